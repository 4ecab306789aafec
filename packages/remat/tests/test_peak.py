import pickle
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from problems import Sketch, chain, generated

from tightfit_remat import BudgetError, Peak, check, frontier, plan


@given(
    seed=st.integers(0, 10**6),
    layers=st.integers(1, 12),
    cost=st.sampled_from(["roofline", "flops"]),
)
def test_more_memory_never_costs_more_and_every_plan_is_valid(seed, layers, cost):
    problem, policy = generated(seed, layers), Peak(cost=cost)
    points = frontier(problem, policy)
    low, high = points[-1].peak, points[0].peak
    costs = []
    for budget in sorted({low + (high - low) * step // 3 for step in range(4)}):
        chosen = plan(problem, budget, policy=policy)
        check(problem, chosen.schedule, budget)
        assert chosen.lower_bound <= chosen.cost * (1 + 1e-9)
        costs.append(chosen.cost)
    assert costs == sorted(costs, reverse=True)


def test_the_same_problem_gives_the_same_plan():
    assert plan(generated(7, 30), "min") == plan(generated(7, 30), "min")


def test_with_no_budget_nothing_costly_is_recomputed():
    assert plan(chain(12)).recomputed_flops == 0


def test_a_value_is_recomputed_several_times_when_once_is_not_enough():
    # With one recomputation each, 36 layers need about 2 * sqrt(36) - 3 values at a time.
    chosen = plan(chain(36), 700, policy=Peak(max_recompute=4))
    assert chosen.peak <= 700
    assert max(Counter(chosen.schedule.ops).values()) > 2


@pytest.mark.parametrize("limit", [1.0, 1.2, 2.0])
def test_max_recompute_caps_the_flops(limit):
    problem = chain(30)
    smallest = plan(problem, "min", policy=Peak(max_recompute=limit))
    assert smallest.flops <= limit * plan(problem).flops
    assert (smallest.recomputed_flops > 0) == (limit > 1)


def test_a_budget_below_the_floor_names_the_floor_which_then_works():
    problem = chain(9, size=2**20)
    with pytest.raises(
        BudgetError, match=r"(?s)budget is 1.0 MiB.*Live at that peak.*min"
    ) as caught:
        plan(problem, 2**20)
    floor = pickle.loads(pickle.dumps(caught.value)).floor
    assert plan(problem, floor).peak == plan(problem, "min").peak == floor
    with pytest.raises(BudgetError):
        plan(problem, floor - 1)


def test_a_fraction_is_of_the_peak_with_no_budget():
    assert plan(chain(19), fraction=0.5).budget == plan(chain(19)).peak // 2 == 1000


def test_exponentially_many_paths_do_not_blow_it_up():
    sketch = Sketch()
    names = [sketch.op(f"f{i}", [sketch.given(f"x{i}")], 10) for i in range(3)]
    for i in range(3, 90):
        names.append(sketch.op(f"f{i}", names[-3:], 10))
    gradient = sketch.turn(sketch.op("loss", names[-1:], 0))
    for name in reversed(names):
        gradient = sketch.op(f"d{name}", [gradient, name], 10)
    problem = sketch.done(gradient)
    assert plan(problem, "min").peak < plan(problem).peak / 2


@pytest.mark.parametrize(
    "call",
    [
        lambda: plan(chain(2), 0.5),
        lambda: plan(chain(2), -1),
        lambda: plan(chain(2), 100, fraction=0.5),
        lambda: plan(chain(2), policy=Peak(cost="time")),
        lambda: Peak(max_recompute=0.5),
        lambda: Peak(effort=0),
    ],
)
def test_bad_arguments_are_refused(call):
    with pytest.raises(ValueError, match=r"Give|Use"):
        call()


def test_a_graph_that_shares_its_step_can_hold_nothing_for_one_recomputation():
    chosen = plan(chain(10), 10**6, most_held=0)
    assert (chosen.held, chosen.recomputed_flops) == (0, 10 * 1000)
    assert plan(chain(10), 10**6, most_held=400).recomputed_flops == 6 * 1000
