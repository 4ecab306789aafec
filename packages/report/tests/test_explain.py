from dataclasses import replace

import pytest
from chains import KIB, chain, reported

from tightfit_graph import Schedule
from tightfit_remat import frontier, regather, simulate


def rows(graph, action):
    return [row for row in graph.decisions if row.action == action]


def repeating_the_first_layer(problem):
    *before, last = range(len(problem.ops))
    return Schedule((*before, 0, last), problem.boundary)


def test_rows_sum_to_their_totals_at_every_point_of_the_frontier():
    problem = chain(12)
    points = frontier(problem)
    assert len(points) > 5
    for point in points:
        (graph,) = reported(problem, point.peak).graphs
        assert sum(row.bytes for row in graph.live) == max(graph.timeline) == point.peak
        assert sum(row.bytes for row in rows(graph, "kept")) == graph.saved_bytes
        assert sum(row.flops for row in graph.decisions) == graph.recomputed_flops


def test_with_no_budget_every_layer_is_kept_and_named():
    (graph,) = reported(chain(3)).graphs
    kept = [(row.module, row.source, row.bytes) for row in graph.decisions]
    assert kept == [(f"layers.{i}", "net.py:7", (i + 1) * KIB) for i in (2, 1, 0)]
    assert graph.decisions[0].why == (
        "the backward aten.mm reads it, and recomputing it would take 1.0 MFLOP"
    )


def test_the_timeline_turns_where_the_incoming_gradient_appears():
    (graph,) = reported(chain(2)).graphs
    assert graph.timeline[: graph.backward_starts] == (0, KIB, 3 * KIB, 3 * KIB + 4)
    assert graph.timeline[graph.backward_starts] == 4 * KIB + 8


@pytest.mark.parametrize(
    ("first_layer", "action", "size", "why"),
    [
        ({}, "recomputed", KIB, "its memory is free until aten.mm needs it"),
        (
            {"tag": "recompute"},
            "recomputed",
            KIB,
            "it is checkpointed, or made from a sharded parameter",
        ),
        ({"random": True}, "recomputed", KIB, "the same random numbers are replayed"),
        ({"gathers": 5 * KIB}, "gathered again", 5 * KIB, "until aten.mm needs it"),
    ],
)
def test_a_repeated_op_says_why(first_layer, action, size, why):
    (graph,) = reported(chain(3, **first_layer), policy=repeating_the_first_layer).graphs
    (row,) = rows(graph, action)
    assert (row.module, row.count, row.bytes, row.flops) == ("layers.0", 1, size, 10**6)
    assert row.why.endswith(why)
    assert graph.regathered_bytes == first_layer.get("gathers", 0)


@pytest.mark.parametrize(
    ("first_layer", "why"),
    [
        ({"once": "it is a custom op"}, "runs once: it is a custom op"),
        ({"tag": "save"}, "your checkpoint policy saves it"),
    ],
)
def test_a_value_that_cannot_be_dropped_says_why(first_layer, why):
    (graph,) = reported(chain(**first_layer), "min").graphs
    (row,) = (row for row in rows(graph, "kept") if row.module == "layers.0")
    assert row.why.endswith(why)


def test_backwards_own_copy_of_a_gather_counts_as_gathering_again():
    problem = regather(chain(3, gathers=5 * KIB, flops=0, collective=True), "always")
    (graph,) = reported(problem).graphs
    (row,) = rows(graph, "gathered again")
    assert (row.count, row.why) == (1, "a gathered parameter is not kept")
    assert graph.regathered_bytes == row.bytes == 5 * KIB


def test_a_snapshot_of_an_input_is_a_kept_row():
    problem = chain(3)
    volatile = replace(problem.storages[0], volatile=True)
    problem = replace(problem, storages=(volatile, *problem.storages[1:]))
    (graph,) = reported(problem, policy=repeating_the_first_layer).graphs
    assert "snapshot of x" in [row.what for row in rows(graph, "kept")]
    assert sum(row.bytes for row in rows(graph, "kept")) == graph.saved_bytes


def test_the_chunks_of_a_head_are_one_split_row():
    problem = chain(3)
    chunks = [replace(op, module="head", chunk=i) for i, op in enumerate(problem.ops[:2])]
    (graph,) = reported(replace(problem, ops=(*chunks, *problem.ops[2:]))).graphs
    (row,) = rows(graph, "split")
    assert (row.module, row.count, row.bytes) == ("head", 2, 3 * KIB)
    assert "2 chunks" in row.why


@pytest.mark.parametrize("error", [300, -300])
def test_a_compilers_correction_is_a_row_so_that_the_sum_still_holds(error):
    problem = chain()

    def timeline(schedule):
        return [held + error for held in simulate(problem, schedule).timeline]

    report = reported(problem, timeline=timeline)
    (graph,) = report.graphs
    assert (graph.live[-1].what, graph.live[-1].bytes) == ("the compiler's correction", error)
    assert sum(row.bytes for row in graph.live) == report.predicted_peak
    assert "read from the compiler's own buffers" in str(report)
