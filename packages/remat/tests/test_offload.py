import random
from dataclasses import replace

import pytest
from problems import chain, generated, schedule
from test_handovers import layers

from tightfit_graph import Link, Transfer
from tightfit_remat import BudgetError, Peak, ScheduleError, check, plan, simulate

MB, NEVER_AGAIN = 10**6, Peak(max_recompute=1)


def linked(problem, speed=1e10, limit=10**12, flops=None):
    returned = {*problem.outputs, *problem.gradients}
    storages = (
        replace(each, movable=each.role == "value" and i not in returned)
        for i, each in enumerate(problem.storages)
    )
    ops = (replace(op, flops=flops or op.flops) for op in problem.ops)
    return replace(problem, storages=tuple(storages), ops=tuple(ops), link=Link(speed, limit))


def moving(problem, name, *moments):
    storage = [each.name for each in problem.storages].index(name)
    plain = schedule(problem, "f0 f1 f2 f3 loss | b3 b2 b1 b0")
    return replace(plain, transfers=(Transfer(storage, *moments),))


def test_a_value_counts_until_it_is_freed_and_again_from_its_fetch():
    problem = linked(chain(4))
    moved = moving(problem, "f0", 2, 3, 7, 8)
    check(problem, moved)
    with_it, without = (simulate(problem, each) for each in (moved, replace(moved, transfers=())))
    saved = [a - b for a, b in zip(without.timeline, with_it.timeline, strict=True)]
    assert saved == [0, 0, 0, 0, 100, 100, 100, 100, 0, 0, 0]
    assert with_it.saved_bytes == without.saved_bytes - 100
    assert with_it.parked == (0, 0, *[100] * 7, 0, 0)


@pytest.mark.parametrize(
    ("transfer", "cause"),
    [
        (("f0", 1, 3, 7, 8), "f1 uses f0 while that is parked"),
        (("f1", 3, 3, 7, 8), "b1 uses f1 while that is parked"),
        (("f3", 2, 2, 3, 3), "sent before it exists"),
        (("f0", 2, 4, 3, 8), "out of order"),
        (("f0", 2, 6, 7, 8), "between forward and backward"),
        (("f0", 2, 3, 4, 8), "between forward and backward"),
        (("loss", 5, 5, 5, 5), "no value that may be parked"),
        (("x", 2, 3, 7, 8), "no value that may be parked"),
    ],
)
def test_the_checker_refuses(transfer, cause):
    with pytest.raises(ScheduleError, match=cause):
        check(problem := linked(chain(4)), moving(problem, *transfer))


def test_the_checker_refuses_a_second_send_and_more_than_the_host_has():
    moved = moving(problem := linked(chain(4)), "f0", 2, 3, 7, 8)
    with pytest.raises(ScheduleError, match="before it is back"):
        check(problem, replace(moved, transfers=moved.transfers * 2))
    with pytest.raises(ScheduleError, match="parks 100 bytes, and the host has room for 99"):
        check(replace(problem, link=Link(1e9, 150, taken=51)), moved)


def test_the_floor_is_one_ops_values_and_the_host_budget_raises_it():
    problem = linked(chain(20, MB))
    assert plan(problem, "min", policy=NEVER_AGAIN).peak == 3 * MB
    bounded = plan(replace(problem, link=Link(1e10, 10 * MB)), "min", policy=NEVER_AGAIN)
    assert 11 * MB <= bounded.peak <= 12 * MB
    assert max(simulate(problem, bounded.schedule).parked) <= 10 * MB


def test_a_fast_link_is_hidden_and_a_slow_one_loses_to_recomputing():
    fast, slow = (plan(linked(chain(20, MB), speed, flops=10**9), 10 * MB) for speed in (1e10, 1e6))
    assert fast.schedule.transfers
    assert fast.waiting == fast.recomputed_flops == 0
    assert all(
        each.sent < each.freed and each.fetched < each.needed for each in fast.schedule.transfers
    )
    assert slow.recomputed_flops > 0
    assert not slow.schedule.transfers


def test_transfers_share_the_link():
    """With ops that take no time, the step waits for every copy in turn."""
    made = plan(linked(chain(20, MB), speed=MB, flops=1), 10 * MB, policy=NEVER_AGAIN)
    assert made.waiting == pytest.approx(2 * len(made.schedule.transfers), rel=1e-3)


def test_parking_and_recomputing_are_mixed_where_the_host_is_small():
    made = plan(linked(chain(40, MB), limit=10 * MB, flops=10**9), 12 * MB)
    assert made.schedule.transfers
    assert (
        0
        < made.recomputed_flops
        < plan(linked(chain(40, MB), limit=0, flops=10**9), 12 * MB).recomputed_flops
    )


def test_a_graph_that_shares_its_step_holds_less():
    problem = linked(chain(10, MB))
    made = plan(problem, 20 * MB, policy=NEVER_AGAIN, most_held=2 * MB)
    assert made.held == simulate(problem, made.schedule).saved_bytes <= 2 * MB


def test_gradients_are_still_handed_over():
    problem = layers(8)
    storages = (
        replace(s, bytes=100 * s.bytes) if s.name[0] == "f" else s for s in problem.storages
    )
    problem = linked(replace(problem, storages=tuple(storages)))
    made = plan(problem, "min", policy=NEVER_AGAIN)
    assert made.schedule.cuts
    assert made.peak < plan(replace(problem, link=None), "min", policy=NEVER_AGAIN).peak / 2


@pytest.mark.parametrize("seed", range(12))
def test_allowing_it_never_gives_a_costlier_plan(seed):
    """Nor under a compiler that errs at random. Each plan is checked as it is made."""
    rng, problem = random.Random(seed), generated(seed, 10)
    flops = 10 ** rng.randint(5, 9)
    problem = linked(problem, 10 ** rng.uniform(3, 8), rng.choice([30, 10**6]), flops)

    def erring(schedule):
        return [simulate(problem, schedule).peak + hash(schedule) % 9]

    policy, searches = Peak(cost=rng.choice(["roofline", "flops"])), {}
    lowest = plan(problem, "min", policy=policy, searches=searches)
    for budget in range(lowest.peak, plan(problem).peak + 10, 7):
        for timeline in (None, erring):
            costs = []
            for each in (problem, replace(problem, link=None)):
                try:
                    made = plan(each, budget, policy=policy, timeline=timeline, searches=searches)
                except BudgetError:
                    costs.append(float("inf"))
                    continue
                costs.append(made.cost)
                assert made.lower_bound <= made.cost * (1 + 1e-9)
                assert timeline or made.peak in [option.peak for option in made.options]
            assert costs[0] <= costs[1]
