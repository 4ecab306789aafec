"""One budget over the graphs of a step, from step to step."""

import pytest
import torch
from plans import SIZE, Graph, step
from torch.utils.checkpoint import checkpoint

from tightfit_remat import BudgetError
from tightfit_step import Budget, Overhead, Tracker


def within(sizes):
    return Tracker(Budget("bytes", sizes * SIZE))


def cost(figures):
    return sum(graph.plan.cost for graph in figures.calls)


class Arena:
    def arena_bytes(self):
        return 0

    def begin_step(self, room):
        self.room = room


def test_a_whole_step_gets_the_budget_less_the_runtimes_part():
    tracker = Tracker(Budget("bytes", 9 * SIZE), arena=(arena := Arena()))
    graph = Graph(tracker, "a", is_whole=True, overhead=Overhead(SIZE, SIZE, packing=110))
    figures = step(tracker, graph)
    assert (figures.calls[0].plan.peak, figures.peak, figures.budget) == (6 * SIZE, 8600, 9 * SIZE)
    assert arena.room == 8 * SIZE


@pytest.mark.parametrize("planned_bytes", [0, 1, 999, 10**12 + 7])
def test_gross_is_the_least_budget_that_allows_a_plan(planned_bytes):
    overhead = Overhead(5, 7, packing=110)
    gross = overhead.gross(planned_bytes)
    assert overhead.allowance(gross) == planned_bytes
    assert planned_bytes == 0 or overhead.allowance(gross - 1) < planned_bytes


def test_several_graphs_start_on_their_floors_and_then_share_the_budget():
    tracker = within(15)
    graphs = [Graph(tracker, key) for key in "ab"]
    first, second, third = (step(tracker, *graphs) for _ in range(3))
    assert first.peak < second.peak <= 15 * SIZE
    assert cost(second) < cost(first)
    assert (first.is_settled, second.is_settled, third.calls) == (False, True, second.calls)


def settled(sizes, weights, **fields):
    graph = Graph(tracker := within(sizes), "block", layers=3, **fields)
    for _ in range(3):
        tracker.run(lambda: [graph(weight) for weight in weights] and None, (), {})
    return tracker.figures(), graph


def layers(count):
    return [torch.nn.Parameter(torch.ones(())) for _ in range(count)]


@pytest.mark.parametrize("sizes", [20, 21, 23])
def test_the_layers_of_one_graph_take_two_plans_and_beat_any_one(sizes):
    (mixed, graph), (tied, _) = settled(sizes, layers(8)), settled(sizes, layers(8), is_tied=True)
    assert (len(set(mixed.calls)), len(set(tied.calls))) == (2, 1)
    assert cost(mixed) < cost(tied)
    assert max(mixed.peak, tied.peak) <= sizes * SIZE
    assert len(graph.compiled) <= 3


def test_a_recurrent_cell_keeps_one_plan_and_so_has_room_for_a_longer_sequence():
    figures, graph = settled(23, weights := layers(1) * 8)
    assert len(set(figures.calls)) == 1
    assert len(step(graph.tracker, *[graph] * 9, inputs=weights[:1]).calls) == 9


def test_paths_that_alternate_are_each_reported():
    graph = Graph(tracker := within(100), "block", layers=3)
    counts = [6, 6, 6, 3, 6, 3, 8, 3]
    assert [len(step(tracker, *[graph] * count).calls) for count in counts] == counts


def test_a_checkpoint_repeats_the_plan_that_its_forward_ran():
    tracker, weight = within(15), torch.ones(2, requires_grad=True)
    graph = Graph(tracker, "block", layers=3)

    def forward():
        return sum(checkpoint(lambda: graph(weight).exp(), use_reentrant=False) for _ in range(4))

    for _ in range(3):
        graph.ran.clear()
        tracker.run(forward, (), {}).backward()
        assert (len(graph.ran), len(set(graph.ran))) == (8, 1)
    assert len(graph.compiled) == 2


def test_a_longer_path_is_refused_before_it_runs_and_fits_when_repeated():
    tracker = within(10)
    first, later = Graph(tracker, "a"), Graph(tracker, "b")
    step(tracker, first)
    with pytest.raises(BudgetError, match="took a new path") as refusal:
        step(tracker, first, later)
    assert (later.ran, later.refusals) == ([], [refusal.value])
    assert step(tracker, first, later).peak <= 10 * SIZE


def test_after_a_refusal_the_shorter_path_gets_its_share_again():
    tracker = within(10)
    first, later = Graph(tracker, "a"), Graph(tracker, "b")
    roomy = [step(tracker, first) for _ in range(2)][-1]
    with pytest.raises(BudgetError):
        step(tracker, first, later)
    assert [cost(step(tracker, first)) > cost(roomy) for _ in range(2)] == [True, False]


def rounded_up(tracker, top):
    """Two graphs, of which only the first has a size. Its plan covers a batch of `top`."""
    return Graph(tracker, "a", tops={0: top}), Graph(tracker, "b", gradients=6 * SIZE)


def test_a_step_that_may_fit_at_its_own_size_goes_on_once_and_is_warned_of():
    graphs = rounded_up(tracker := within(10), 12)
    with pytest.warns(UserWarning, match="over the budget.* for a larger batch"):
        assert step(tracker, *graphs, inputs=[8]).peak > 10 * SIZE
    assert tracker.ceiling(is_whole=False) == 0
    with pytest.raises(BudgetError, match="Raise the budget"):
        step(tracker, *graphs, inputs=[8])
    assert [len(graph.compiled) for graph in graphs] == [2, 1]


def test_a_step_that_is_too_large_at_its_own_size_too_is_refused_with_a_floor_that_works():
    with pytest.raises(BudgetError) as refusal:
        step(tracker := within(10), *rounded_up(tracker, 96), inputs=[95])
    tracker = Tracker(Budget("bytes", refusal.value.floor))
    assert step(tracker, *rounded_up(tracker, 96), inputs=[95]).peak == refusal.value.floor


def test_a_share_is_of_the_fastest_plans_peak():
    def last(budget):
        graphs = [Graph(tracker := Tracker(budget), "a")]
        graphs.append(Graph(tracker, "b"))
        return [step(tracker, *graphs) for _ in range(2)][-1]

    free, part, floor = last(None), last(Budget("fraction", 0.7)), last(Budget("min"))
    assert floor.budget == floor.peak < part.peak <= part.budget == int(0.7 * free.peak)
