import pytest
from problems import Sketch, schedule

from tightfit_graph import Schedule
from tightfit_remat import ScheduleError, check


@pytest.fixture
def problem():
    sketch = Sketch()
    sketch.op("a", [sketch.given("x", 8, volatile=True)], 10)
    sketch.op("draw", ["a"], 10, random=True)
    sketch.op("spare", [], 10, random=True)
    sketch.op("log", ["a"], 0, once="it has an effect")
    sketch.op("kept", ["draw"], 10, tag="save")
    sketch.op("dropped", ["kept"], 10, tag="recompute")
    sketch.op("y", ["dropped"], 10)
    sketch.op("write", ["y"], 0, once="it has an effect", overwrites=["x"])
    tangent = sketch.turn("y")
    sketch.op("tick", [], 0, once="it has an effect")
    return sketch.done(sketch.op("dx", [tangent, "dropped", "draw"], 10))


GOOD = "a draw spare log kept dropped y write | tick dropped dx"


@pytest.mark.parametrize("text", [GOOD, GOOD.replace("tick", "tick a draw a draw")])
def test_valid_schedules_pass(problem, text):
    check(problem, schedule(problem, text), budget=100)


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("a draw", "draw a", "draw reads a before it exists"),
        ("y write |", "| y write", "The forward's result reads y before it exists"),
        (" dx", "", "The backward's result reads dx before it exists"),
        ("| tick dropped dx", "dx | tick", "dx reads tangent before it exists"),
        ("write |", "write a |", "a reads x after write wrote it"),
        ("tick", "tick log", "log runs 2 times"),
        ("log ", "", "log runs 0 times"),
        ("spare ", "", "spare never runs"),
        ("draw spare", "spare draw", "spare runs before draw"),
        ("spare log", "log spare", "log runs before spare"),
        ("| tick", "tick |", "tick runs in forward"),
        ("write |", "| write", "write runs in backward"),
        ("tick", "tick kept", "tagged to be saved"),
        ("tick dropped", "tick", "dropped is tagged to be recomputed"),
    ],
)
def test_each_kind_of_broken_schedule_is_rejected(problem, old, new, fault):
    with pytest.raises(ScheduleError, match=fault):
        check(problem, schedule(problem, GOOD.replace(old, new)))


def test_a_peak_over_the_budget_is_rejected(problem):
    good = schedule(problem, GOOD)
    check(problem, good, budget=40)
    with pytest.raises(ScheduleError, match="peaks at 40 bytes, over the budget of 39"):
        check(problem, good, budget=39)
    with pytest.raises(ScheduleError, match="peaks at 41 bytes"):
        check(problem, good, budget=40, peak=41)


@pytest.mark.parametrize(
    ("broken", "fault"),
    [(Schedule((0,), 2), "boundary is 2"), (Schedule((-1,), 0), "no op -1")],
)
def test_a_malformed_schedule_is_rejected(problem, broken, fault):
    with pytest.raises(ScheduleError, match=fault):
        check(problem, broken)
