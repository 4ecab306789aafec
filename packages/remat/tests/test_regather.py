from collections import Counter

import pytest
from problems import Sketch

from tightfit_remat import MinCut, Peak, SaveAll, plan, regather

LAYERS, WEIGHT = 4, 1000


def sharded(gathered_outside=False):
    """Each layer's backward reads its weight: gathered here, or by an engine and then cast."""
    sketch = Sketch()
    value = sketch.given("x")
    for i in range(LAYERS):
        sketch.given(f"shard{i}", WEIGHT)
    for i in range(LAYERS):
        gather = {"gathers": WEIGHT, "collective": True, "once": "it is a collective"}
        sketch.op(f"w{i}", [f"shard{i}"], WEIGHT, flops=0, **{} if gathered_outside else gather)
        value = sketch.op(f"f{i}", [value, f"w{i}"], 10)
    gradient = sketch.turn(value)
    for i in reversed(range(LAYERS)):
        gradient = sketch.op(f"b{i}", [gradient, f"w{i}"], 10)
    return sketch.done(gradient)


def runs(problem, made):
    return Counter(problem.ops[op].name for op in made.schedule.ops)


@pytest.mark.parametrize("policy", [Peak(), MinCut(), SaveAll()], ids=repr)
@pytest.mark.parametrize("outside", [False, True])
def test_always_holds_one_weight_at_a_time_under_every_policy(policy, outside):
    problem = regather(sharded(outside), "always", sharded=range(1, LAYERS + 1) if outside else ())
    made = plan(problem, policy=policy)
    assert made.saved_bytes < WEIGHT <= made.peak < 2 * WEIGHT
    assert [runs(problem, made)[f"w{i}"] for i in range(LAYERS)] == [2] * LAYERS


def test_auto_gathers_again_only_under_a_budget_and_never_does_not():
    problem = regather(sharded(), "auto")
    assert runs(problem, plan(problem))["w0"] == 1
    assert runs(problem, plan(problem, "min"))["w0"] == 2
    assert plan(regather(sharded(), "never"), "min").peak > LAYERS * WEIGHT


def test_a_checkpointed_collective_runs_exactly_twice_whatever_the_budget():
    sketch = Sketch()
    summed = sketch.op("sum", [sketch.given("x")], 10, collective=True, tag="recompute")
    gradient = sketch.turn(sketch.op("loss", [summed], 0))
    for i in range(2):
        gradient = sketch.op(f"b{i}", [gradient, summed], 10)
    problem = regather(sketch.done(gradient))
    assert [runs(problem, plan(problem, budget))["sum"] for budget in (None, "min")] == [2, 2]


@pytest.mark.parametrize(
    ("options", "message"), [({"mode": "often"}, "no regather mode"), ({"sharded": [9]}, "input 9")]
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        regather(sharded(), **options)
