from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from problems import Sketch, chain, generated

from tightfit_remat import MinCut, Peak, SaveAll, ScheduleError, plan

NO_RULES = MinCut(
    save_heavy_ops=False,
    save_materialized=False,
    save_far_apart=False,
    save_long_chains=False,
    save_reductions=False,
)


def repeated(problem, policy):
    runs = Counter(plan(problem, policy=policy).schedule.ops)
    return {problem.ops[index].name for index, count in runs.items() if count > 1}


@given(seed=st.integers(0, 10**6), layers=st.integers(1, 12))
def test_save_all_recomputes_only_what_is_tagged(seed, layers):
    problem = generated(seed, layers)
    assert repeated(problem, SaveAll()) <= {op.name for op in problem.ops if op.tag == "recompute"}


@given(
    seed=st.integers(0, 10**6),
    ratio=st.floats(0, 1),
    solver=st.sampled_from(["dp", "greedy", "hirschberg", "ilp"]),
    cost=st.sampled_from(["flops", "roofline", "profile"]),
)
def test_the_cut_stays_within_its_ratio(seed, ratio, solver, cost):
    problem = generated(seed, 10)
    least, chosen, most = (
        plan(problem, policy=MinCut(saved_ratio=r, solver=solver, cost=cost)).saved_bytes
        for r in (0, ratio, 1)
    )
    assert least <= chosen <= least + ratio * (most - least)


def test_a_ratio_uses_the_room_that_it_is_given():
    assert plan(chain(20), policy=MinCut(saved_ratio=0.5)).saved_bytes == 1000


def network(*layers, reader_flops=0):
    """Backward reads the last layer. A layer is a name, what it reads, its size and its FLOPs."""
    sketch = Sketch()
    sketch.given("x")
    for name, reads, size, flops in layers:
        sketch.op(name, reads, size, flops=flops)
    tangent = sketch.turn(sketch.op("loss", [name], 0, flops=0))
    return sketch.done(sketch.op("dx", [tangent, name], 8, flops=reader_flops))


@pytest.mark.parametrize(
    ("rule", "problem"),
    [
        ("save_heavy_ops", network(("a", "x", 8, 1000))),
        ("save_materialized", network(("a", "x", 8, 0), reader_flops=1000)),
        ("save_far_apart", network(("a", "x", 8, 0), ("b", "a", 9, 1000), ("c", "ab", 8, 0))),
        ("save_reductions", network(("a", "x", 80, 0), ("b", "a", 8, 0))),
        (
            "save_long_chains",
            network(*((f"a{i}", [f"a{i - 1}" if i else "x"], 8, 0) for i in range(120))),
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_rule_alone_forbids_its_kind_of_recomputation(rule, problem):
    assert plan(problem, policy=NO_RULES).saved_bytes == 0
    assert plan(problem, policy=replace(NO_RULES, **{rule: True})).saved_bytes == 8


@pytest.mark.parametrize("policy", [SaveAll(), MinCut(), Peak()])
def test_an_unsatisfiable_tag_names_the_op_and_the_reason(policy):
    sketch = Sketch()
    sketch.op("y", [sketch.given("x")], 8, tag="recompute", once="it has an effect")
    problem = sketch.done(sketch.op("dx", [sketch.turn(), "y"], 8))
    with pytest.raises(ScheduleError, match=r"(?s)MUST_RECOMPUTE.*y \(op.*it has an effect"):
        plan(problem, policy=policy)


def test_a_ratio_out_of_range_is_refused():
    with pytest.raises(ValueError, match="between 0 and 1"):
        MinCut(saved_ratio=2)
