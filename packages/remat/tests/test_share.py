from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st
from problems import chain

from tightfit_remat import BudgetError, Call, Option, plan, share

PLANS = [Option(peak=50, held=40, cost=0), Option(35, 20, 2), Option(25, 5, 5)]


def peak_of(options, calls, chosen):
    plans = [options[call.graph][chosen[call.graph]] for call in calls]
    return max(
        sum(plan.held for plan in plans[:i]) + plans[i].peak + sum(c.left for c in calls[i + 1 :])
        for i in range(len(calls))
    )


def test_the_graph_that_recomputes_cheaply_gives_way():
    dear = [Option(plan.peak, plan.held, 10 * plan.cost) for plan in PLANS]
    shares = share([PLANS, dear], [Call(0), Call(1)], 70)
    assert (shares.chosen, shares.peak) == ((1, 0), 70)


def test_a_graph_that_is_called_again_holds_its_values_again():
    assert share([PLANS], [Call(0)] * 3, 75).chosen == (1,)
    assert share([PLANS], [Call(0)] * 3, 74).chosen == (2,)


def test_gradients_of_later_graphs_squeeze_earlier_ones():
    assert share([PLANS, PLANS], [Call(0), Call(1, left=60)], 100).chosen == (1, 0)


@given(
    order=st.lists(st.integers(0, 2), max_size=3).map(lambda more: [0, 1, 2, *more]),
    left=st.integers(0, 30),
    budget=st.integers(20, 300),
)
def test_a_share_fits_whenever_any_choice_does(order, left, budget):
    options, calls = [PLANS] * 3, [Call(graph, left) for graph in order]
    floor = min(peak_of(options, calls, chosen) for chosen in product(range(3), repeat=3))
    if budget < floor:
        with pytest.raises(BudgetError) as caught:
            share(options, calls, budget)
        assert caught.value.floor == floor
    else:
        shares = share(options, calls, budget)
        assert shares.peak == peak_of(options, calls, shares.chosen) <= budget


def test_a_graph_that_is_never_called_is_refused():
    with pytest.raises(ValueError, match="at least one option and one call"):
        share([PLANS, PLANS], [Call(0)], 100)


def test_a_graph_that_shares_its_step_can_hold_nothing_for_one_recomputation():
    chosen = plan(chain(10), 10**6, most_held=0)
    assert (chosen.held, chosen.recomputed_flops) == (0, 10 * 1000)
    assert plan(chain(10), 10**6, most_held=400).recomputed_flops == 6 * 1000
