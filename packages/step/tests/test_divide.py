"""Dividing a limit among the calls of generated steps."""

import subprocess
import sys
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tightfit_remat import BudgetError, Call, Fixed, Option, StepTrace, check_step
from tightfit_step import divide

SMALL, MIDDLE, FAST = PLANS = Option(25, 5, 5), Option(35, 20, 2), Option(50, 40, 0)
quick = settings(max_examples=150, derandomize=True, database=None, deadline=None)


def chosen(limit, *items):
    check_step(trace := StepTrace(items), plan := divide(trace, limit), limit)
    return plan.options


def test_the_graph_that_recomputes_cheaply_gives_way():
    dear = tuple(Option(plan.peak, plan.held, 10 * plan.cost) for plan in PLANS)
    assert chosen(70, Call("a", PLANS), Call("b", dear)) == (MIDDLE, dear[2])


def test_tied_calls_hold_their_values_each_and_take_one_plan():
    calls = [Call("a", PLANS, is_tied=True)] * 3
    assert (chosen(75, *calls), chosen(74, *calls)) == ((MIDDLE,) * 3, (SMALL,) * 3)


def test_the_last_calls_of_a_graph_take_what_is_left():
    assert chosen(74, *[Call("a", PLANS)] * 3) == (SMALL, MIDDLE, MIDDLE)
    assert chosen(110, *[Call("a", PLANS)] * 3) == (MIDDLE, FAST, FAST)


def test_a_further_plan_is_not_compiled_for_a_small_gain():
    plans = Option(25, 5, 100), Option(50, 40, 99)
    assert chosen(60, *[Call("a", plans)] * 3) == (plans[0],) * 3


def test_gradients_of_later_items_squeeze_earlier_ones():
    assert chosen(100, Call("a", PLANS), Call("b", PLANS, gradients=60)) == (MIDDLE, FAST)
    assert chosen(100, Call("a", PLANS), Fixed(gradients=70)) == (SMALL,)


@st.composite
def frontiers(draw):
    """From the smallest to the fastest."""
    peak, held, cost, found = draw(st.integers(5, 40)), draw(st.integers(0, 5)), 30, []
    for more, kept, saved in draw(st.lists(st.tuples(*[st.integers(1, 9)] * 3), max_size=2)):
        found.append(Option(peak, held, cost))
        peak, held, cost = peak + more + kept, held + kept, cost - saved
    return (*found, Option(peak, held, cost))


@st.composite
def traces(draw):
    graphs, sizes = draw(st.lists(frontiers(), min_size=1, max_size=3)), st.integers(0, 15)
    calls = st.sampled_from(range(len(graphs))).flatmap(
        lambda g: st.builds(Call, st.just(g), st.just(graphs[g]), sizes, st.booleans())
    )
    return StepTrace(
        tuple(draw(st.lists(calls | st.builds(Fixed, sizes, sizes, sizes), max_size=6)))
    )


def peak_of(trace, options):
    options = iter(options)
    runs = [
        next(options) if isinstance(x, Call) else Option(x.held + x.scratch, x.held, 0)
        for x in trace.items
    ]
    peaks = (
        sum(x.held for x in runs[:i]) + run.peak + sum(x.gradients for x in trace.items[i + 1 :])
        for i, run in enumerate(runs)
    )
    return max(peaks, default=0)


@quick
@given(traces(), st.integers(-10, 60))
def test_a_step_fits_whenever_any_choice_does_and_its_plan_is_proved(trace, spare):
    calls = [item for item in trace.items if isinstance(item, Call)]
    floor = min(peak_of(trace, each) for each in product(*(call.options for call in calls)))
    if spare < 0:
        with pytest.raises(BudgetError) as caught:
            divide(trace, floor + spare)
        assert caught.value.floor == floor
        return
    plan = divide(trace, floor + spare)
    check_step(trace, plan, floor + spare)
    assert plan.peak == peak_of(trace, plan.options)
    assert len({*zip((call.graph for call in calls), plan.aims, strict=True)}) == len(
        {*zip((call.graph for call in calls), plan.options, strict=True)}
    )
    fastest = tuple(call.options[-1] for call in calls)
    assert plan.options == fastest or peak_of(trace, fastest) > floor + spare


def test_dividing_imports_no_torch():
    program = "import sys, tightfit_step._divide.division; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
