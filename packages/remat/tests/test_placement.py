"""How many weights stay on the device, beside a step whose cost falls with its room."""

import random

from tightfit_remat import Chain, ChainLink, LinkOption, Parcel, count_kept, room_costs


def test_what_stays_leaves_the_step_its_floor_and_never_shrinks_as_the_total_grows():
    draw = random.Random(0)
    for _ in range(200):
        parcels = [Parcel(draw.randint(1, 50), draw.random()) for _ in range(draw.randint(0, 12))]
        rooms = [(draw.randint(1, 200), 5 * draw.random()) for _ in range(draw.randint(1, 6))]
        counts = [count_kept(parcels, rooms, free) for free in range(0, 820, 7)]
        assert counts == sorted(counts)
        assert counts[-1] == len(parcels)
        for free, count in zip(range(0, 820, 7), counts, strict=True):
            assert not count or sum(x.bytes for x in parcels[:count]) + min(rooms)[0] <= free


def test_the_step_gets_the_room_that_is_worth_more_to_it_than_to_the_weights():
    options = LinkOption("keep", 10, 10, 10, 1.0), LinkOption("again", 10, 10, 0, 2.0)
    rooms = room_costs(Chain((ChainLink(options),) * 5))
    assert rooms[0] == (10, 9.0)
    assert rooms[-1] == (50, 5.0)
    assert count_kept([Parcel(10, 0.5)] * 9, rooms, 70) == 2
    assert count_kept([Parcel(10, 2.0)] * 9, rooms, 70) == 6
