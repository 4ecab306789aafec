from dataclasses import replace

import pytest
from problems import Sketch, schedule

from tightfit_graph import Handover
from tightfit_remat import BudgetError, MinCut, Peak, SaveAll, ScheduleError, check, plan, simulate

WEIGHT, ROW = 1000, 10


def layers(count, **handover):
    """Each layer's backward makes its weight's gradient, and then reads the weight."""
    sketch = Sketch()
    value = sketch.op("f-1", [sketch.given("x")], ROW)
    for i in range(count):
        value = sketch.op(f"f{i}", [value, sketch.given(f"w{i}", WEIGHT)], ROW)
    gradient = sketch.turn(sketch.op("loss", [value], 0))
    for i in reversed(range(count)):
        sketch.op(f"dw{i}", [gradient, f"f{i - 1}"], WEIGHT)
        gradient = sketch.op(f"b{i}", [gradient, f"w{i}"], ROW)
    handovers = [Handover(*sketch.find([f"dw{i}", f"w{i}"]), **handover) for i in range(count)]
    return sketch.done(gradient, *(f"dw{i}" for i in range(count)), handovers=tuple(handovers))


@pytest.mark.parametrize("policy", [Peak(), MinCut(), SaveAll()])
def test_gradients_that_do_not_stay_are_never_held_together(policy):
    made = plan(layers(6), policy=policy)
    assert made.peak == simulate(layers(6), made.schedule).peak < 2 * WEIGHT
    assert simulate(layers(6), replace(made.schedule, cuts=())).peak > 6 * WEIGHT


def test_gradients_that_stay_count_to_the_end():
    assert plan(layers(6, stays=True), "min").peak > 6 * WEIGHT


def test_what_a_hook_takes_counts_beside_its_gradient():
    plain, hooked = (plan(layers(6, workspace=size), "min").peak for size in (0, 3 * WEIGHT))
    assert 3 * WEIGHT - 2 * ROW <= hooked - plain <= 3 * WEIGHT + 2 * ROW


def test_memory_beside_the_step_counts_as_far_as_the_floor_allows():
    problem = layers(6)
    floor, fastest = plan(problem, "min").peak, plan(problem).peak
    assert plan(problem, fastest + 5, beside=5).peak == fastest
    assert plan(problem, fastest, beside=10**6).peak == floor < fastest
    with pytest.raises(BudgetError):
        plan(problem, floor - 1, beside=5)


@pytest.mark.parametrize(
    ("backward", "cuts", "fault"),
    [
        ("dw1 b1 dw0 b0", [(2, "dw1")], None),
        ("dw1 b1 dw0 b0", [(1, "dw1")], "before the last use of w1"),
        ("dw1 b1 f1 dw0 b0", [(2, "dw1")], "before the last use of w1"),
        ("b1 dw1 dw0 b0", [(1, "dw1")], "before the last use of dw1"),
        ("dw1 b1 dw0 b0", [(2, "dw1"), (3, "dw1")], "no gradient that waits"),
        ("dw1 b1 dw0 b0", [(2, "b1")], "no gradient that waits"),
        ("dw1 b1 dw0 b0", [(4, "dw0"), (2, "dw1")], "out of order"),
        ("dw1 b1 dw0 b0", [(0, "dw1")], "not in the backward"),
    ],
)
def test_a_gradient_goes_only_once_it_is_complete_and_its_weight_has_no_reader(
    backward, cuts, fault
):
    problem = layers(2)
    names = [storage.name for storage in problem.storages]
    whole = schedule(problem, f"f-1 f0 f1 loss | {backward}")
    cut = replace(whole, cuts=tuple((4 + at, (names.index(name),)) for at, name in cuts))
    if fault is None:
        check(problem, cut, budget=2 * WEIGHT - 1)
    else:
        with pytest.raises(ScheduleError, match=fault):
            check(problem, cut)
