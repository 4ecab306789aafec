from hypothesis import given
from hypothesis import strategies as st
from problems import Sketch, chain, generated, schedule

from tightfit_remat import frontier, simulate


def test_a_value_lives_from_its_op_to_its_last_read():
    problem = chain(3)
    result = simulate(problem, schedule(problem, "f0 f1 f2 loss | b2 b1 b0"))
    assert result.timeline == (0, 100, 200, 300, 300, 400, 400, 300, 100)
    assert (result.peak, result.saved_bytes, result.flops) == (400, 300, 7000)
    assert sum(held.bytes for held in result.live) == result.peak


def test_a_recomputed_value_is_not_held_in_between():
    problem = chain(3)
    result = simulate(problem, schedule(problem, "f0 f1 f2 loss | b2 f0 f1 b1 f0 b0"))
    assert (result.peak, result.saved_bytes, result.flops) == (300, 100, 10_000)


def test_workspace_outputs_tangents_and_gradient_copies_count():
    sketch = Sketch()
    sketch.op("y", [sketch.given("x", 10**6)], 10, workspace=500)
    problem = sketch.done(sketch.op("dx", [sketch.turn("y", tangent=20), "x"], 40), epilogue=80)
    assert simulate(problem, schedule(problem, "y | dx")).timeline == (0, 510, 70, 150)


def test_a_value_inside_a_fused_kernel_is_free_unless_it_is_saved():
    sketch = Sketch()
    sketch.op("a", [sketch.given("x")], 100, fusion="inline")
    sketch.op("y", ["a"], 1, fusion="loop")
    problem = sketch.done(sketch.op("dx", [sketch.turn("y"), "a"], 10, fusion="inline"))
    assert simulate(problem, schedule(problem, "a y | dx")).peak == 111
    assert simulate(problem, schedule(problem, "a y | a dx")).peak == 11


def test_rereading_a_volatile_input_takes_a_snapshot():
    sketch = Sketch()
    sketch.op("y", [sketch.op("a", [sketch.given("x", 70, volatile=True)], 5)], 0)
    problem = sketch.done(sketch.op("dx", [sketch.turn("y"), "a"], 0))
    assert simulate(problem, schedule(problem, "a y | dx")).saved_bytes == 5
    assert simulate(problem, schedule(problem, "a y | a dx")).saved_bytes == 70


@given(seed=st.integers(0, 10**6), layers=st.integers(1, 10))
def test_the_policys_fast_model_agrees(seed, layers):
    problem = generated(seed, layers)
    for point in frontier(problem):
        result = simulate(problem, point.schedule)
        assert (point.peak, point.held) == (result.peak, result.saved_bytes)
