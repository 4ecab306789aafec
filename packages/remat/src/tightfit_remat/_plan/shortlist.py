"""A few plans of a graph that is one link of a chain, and what each needs at given sizes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tightfit_graph import Problem, Schedule
from tightfit_remat._arrays.lifetimes import Lifetimes
from tightfit_remat._arrays.tables import Tables
from tightfit_remat._policies.peak.holding import search_holding
from tightfit_remat._policies.peak.search import Peak, Point
from tightfit_remat._simulate import simulate

_HELD_LEVELS, _PEAK_LEVELS = 9, 4
_TIED = 1.003
"""Of the plans that cost at most this many times the cheapest, the smallest is taken."""
_SPARE_STATES = 3
"""The generator states that a replay of random numbers holds, beyond one for each random op."""


class Needs(NamedTuple):
    """One plan of a link's graph. Bytes leave out its inputs, and costs are in the model's unit."""

    forward: int
    saved: int
    backward: int
    """The peak of its backward, without the outputs that only later links read."""
    outputs: int
    states: int
    """The states of the random generator among the saved bytes."""
    cost: float
    forward_cost: float
    flops: int
    forward_flops: int
    of_a_second: float
    """The cost of one second."""


def shortlist(problem: Problem, policy: Peak) -> list[Schedule]:
    """Returns the plans that are cheapest at several levels of held bytes and of peak."""
    tables = Tables(problem, policy.cost)
    points = search_holding(tables, policy)
    fastest, least = points[0], min(point.held for point in points)
    states = problem.rng_state * int(tables.random.sum())
    lean = [point for point in points if point.held <= least + states]
    levels = np.linspace(fastest.held, least, _HELD_LEVELS)
    groups = [[point for point in points if point.held <= level] for level in levels]
    for among in (points, lean):
        levels = np.linspace(_best(among).peak, min(p.peak for p in among), _PEAK_LEVELS)
        groups += ([point for point in among if point.peak <= level] for level in levels)
    chosen = [fastest, *map(_best, filter(None, groups)), points[-1]]
    return list(dict.fromkeys(point.schedule for point in chosen))


def _best(points: list[Point]) -> Point:
    most = _TIED * min(point.cost for point in points)
    return min((p for p in points if p.cost <= most), key=lambda p: (p.held + p.peak, p.cost))


class Pricer:
    """Prices the schedules of one problem, which must have integer sizes."""

    def __init__(self, problem: Problem, cost: str) -> None:
        self.problem, self._tables = problem, Tables(problem, cost)

    def needs(
        self, schedule: Schedule, compiled: tuple[Sequence[int], Sequence[int]] | None = None
    ) -> Needs:
        """Returns what a schedule needs.

        `compiled` has a compiler's account of the bytes held over time, in forward and in backward.
        The forward's last entry is what it leaves.
        """
        problem, tables = self.problem, self._tables
        made = {s: int(problem.storages[s].bytes) for s in problem.outputs}
        made = {s: size for s, size in made.items() if problem.storages[s].role == "value"}
        first, later = list(schedule.ops[: schedule.boundary]), schedule.ops[schedule.boundary :]
        read = {s for op in later for s in problem.ops[op].reads}
        draws = sum(op.random or op.target.endswith("seeds") for op in problem.ops)
        states = draws * problem.rng_state
        if compiled:
            forward, backward = ([size + problem.constants for size in x] for x in compiled)
            saved = max(compiled[0][-1] - sum(made.values()), 0)
            backward.append(backward[-1] + int(problem.epilogue))
        else:
            simulation = simulate(problem, schedule)
            timeline, start = list(simulation.timeline), simulation.backward_starts
            forward, backward, saved = timeline[:start], timeline[start:], simulation.saved_bytes
        spare = (2 * draws + _SPARE_STATES) * problem.rng_state * bool(draws)
        cost = Lifetimes(tables, tables.sequence(schedule)).cost
        share = tables.op_cost[first].sum() / max(tables.op_cost[list(schedule.ops)].sum(), 1e-30)
        return Needs(
            forward=max(forward) + spare,
            saved=saved + states,
            backward=max(backward) + spare - sum(n for s, n in made.items() if s not in read),
            outputs=sum(made.values()),
            states=states,
            cost=cost,
            forward_cost=float(cost * share),
            flops=int(tables.flops[list(schedule.ops)].sum()),
            forward_flops=int(tables.flops[first].sum()),
            of_a_second=tables.cost_of_a_second,
        )
