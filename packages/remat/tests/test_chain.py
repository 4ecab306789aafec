"""Choosing the options of a chain, against its checker and against trying every choice."""

import itertools
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tightfit_remat import (
    Chain,
    ChainLink,
    ChainPlan,
    LinkOption,
    Rerun,
    ScheduleError,
    check_chain,
    choose_chain,
    fastest_chain,
    lowest_chain,
)

RERUN = Rerun(cost=1.0, flops=1)
FAST = LinkOption("fast", forward=110, backward=130, held=100, cost=3.0, rerun=RERUN)
LEAN = LinkOption("lean", forward=30, backward=130, held=0, cost=3.8, recomputed=1, rerun=RERUN)
BLOCK = ChainLink((FAST, LEAN), input=10, outputs=10, follows=True)


def plans(plan):
    return [option.plan for option in plan.options]


@st.composite
def chains(draw, most=12):
    sizes = st.integers(0, 100)

    def option(name):
        held, parked = draw(sizes), draw(st.sampled_from([0, 0, 20]))
        rerun = draw(st.sampled_from([None, RERUN, RERUN._replace(copies=3)]))
        peaks = held + draw(sizes), held + draw(sizes)
        cost = draw(st.integers(1, 9))
        return LinkOption(name, *peaks, held, cost, 0, "kept", parked > 0, parked, rerun)

    kinds = [tuple(map(option, range(draw(st.integers(1, 3))))) for _ in range(2)]
    kinds = [(*each, each[0]._replace(parked=0, parks_input=False)) for each in kinds]
    links = [
        ChainLink(
            draw(st.sampled_from(kinds)), *(draw(sizes) for _ in range(5)), draw(st.booleans())
        )
        for _ in range(draw(st.integers(1, most)))
    ]
    return Chain(tuple(links), host=draw(st.sampled_from([0, 40, 1000])))


@given(chains(), st.floats(0, 1))
def test_every_plan_passes_the_checker(chain, share):
    floor, lowest = lowest_chain(chain)
    check_chain(chain, lowest, floor)
    limit = int(floor + share * max(fastest_chain(chain).peak - floor, 0))
    if plan := choose_chain(chain, limit):
        check_chain(chain, plan, limit)


@given(chains(most=4), st.integers(100, 700))
def test_a_plan_is_found_whenever_some_choice_of_options_fits(chain, limit):
    links = [x._replace(options=tuple(o for o in x.options if not o.parked)) for x in chain.links]
    chain, fitting = Chain(tuple(links)), []
    for options in itertools.product(*(link.options for link in links)):
        plan = ChainPlan(options, (False,) * len(links), 10**6)
        fitting += [plan] * (max(map(max, check_chain(chain, plan, 10**6))) <= limit)
    assert choose_chain(chain, limit) or not fitting


def test_room_to_spare_goes_to_the_last_blocks():
    plan = choose_chain(Chain((BLOCK,) * 8), 8 * 10 + 130 + 200)
    assert plans(plan) == ["lean"] * 5 + ["fast"] * 3
    assert not any(plan.rebuilt)


def test_a_head_takes_memory_only_where_that_saves_more_than_the_blocks_would():
    def head(tiled_cost):
        whole, tiled = (
            LinkOption("whole", 300, 400, 0, 1.0),
            LinkOption("tiled", 9, 9, 0, tiled_cost),
        )
        return Chain((*(BLOCK,) * 8, ChainLink((whole, tiled))))

    assert plans(choose_chain(head(1.1), 500))[-2:] == ["fast", "tiled"]
    assert plans(choose_chain(head(9.0), 500))[-2:] == ["lean", "whole"]


def test_inputs_are_rebuilt_only_as_far_as_is_needed():
    chain = Chain((BLOCK,) * 32)
    counts = [sum(choose_chain(chain, 130 + 10 * kept).rebuilt) for kept in (32, 24, 16, 8)]
    assert counts[0] == 0
    assert counts == sorted(set(counts))
    assert lowest_chain(chain)[0] == 130 + 10 * 8  # 8 + 7 + ... + 1 is the first sum past 32.


def test_the_limit_on_recomputation_holds():
    assert choose_chain(Chain((BLOCK,) * 32, most_recomputed=40), 130 + 80) is None


def test_a_forward_that_is_over_does_not_count():
    link = ChainLink((FAST._replace(forward=999),))
    assert choose_chain(Chain((link,)), 200) is None
    assert choose_chain(Chain((link._replace(has_run=True),)), 200)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"peak": 100}, "peaks at"),
        ({"rebuilt": (True, False)}, "nothing can rebuild"),
        ({"options": (FAST, FAST._replace(held=0))}, "does not have"),
        ({"options": (FAST,)}, "2 links"),
    ],
)
def test_the_checker_refuses_a_spoiled_plan(change, words):
    chain = Chain((BLOCK,) * 2)
    with pytest.raises(ScheduleError, match=words):
        check_chain(chain, replace(fastest_chain(chain), **change), 1000)
