"""The `peak` policy: for every peak, the cheapest schedule found.

Minimum cuts of `cost + price x saved bytes`, over a range of prices, choose what to save. A descent
from each then lowers the real peak, recomputing a value as often as pays. Nothing here sees a
budget, so more memory never gives a costlier plan. The result is not proven optimal: `_bound` says
how far off it can be.
"""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tightfit_graph import Problem, Schedule
from tightfit_remat._descent import Descent, Limits
from tightfit_remat._evict import Facts
from tightfit_remat._layout import Layout
from tightfit_remat._seeds import seeds_of
from tightfit_remat._tables import Tables

_TRIALS = 2500
_FINELY_SEARCHED = 2500
"""A graph of more ops than this, times the effort, is searched in fewer and longer steps."""
_MOST_HASTE = 4
_IDLE = 6
"""A later descent is abandoned after this many steps in a row that add nothing to the frontier."""


@dataclass(frozen=True, eq=False)
class Point:
    """One plan of a frontier. `cost` is in seconds, or in FLOPs under the `flops` model."""

    peak: int
    held: int
    """What stays from forward to backward: saved values and outputs."""
    cost: float
    tables: Tables = field(repr=False)
    _sequence: NDArray[np.int32] = field(repr=False)

    @staticmethod
    def of(layout: Layout) -> "Point":
        sequence = layout.sequence.astype(np.int32)
        return Point(layout.peak, layout.held_bytes, layout.cost, layout.tables, sequence)

    def laid_out(self, tables: Tables | None = None) -> Layout:
        return Layout(tables or self.tables, self._sequence.astype(np.int64))

    @property
    def schedule(self) -> Schedule:
        return self.tables.schedule(self._sequence)


@dataclass(frozen=True, kw_only=True)
class Peak:
    cost: str = "roofline"
    max_recompute: float = 2.0
    """The most FLOPs allowed, as a multiple of a plain step's."""
    effort: float = 1.0
    """Scales how many schedules may be tried."""

    def __post_init__(self) -> None:
        if not (self.max_recompute >= 1 and 0 < self.effort < np.inf):
            raise ValueError(
                f"max_recompute is {self.max_recompute} and effort is {self.effort}. "
                "Give a max_recompute of at least 1 and a finite effort above 0."
            )

    def __call__(self, problem: Problem) -> Schedule:
        """The fastest schedule."""
        return frontier(problem, self)[0].schedule


def frontier(problem: Problem, policy: Peak | None = None) -> list[Point]:
    """Plans from the fastest to the smallest. Each has a lower peak and a higher cost."""
    policy = policy or Peak()
    return search(Tables(problem.at(), policy.cost), policy)


def search(tables: Tables, policy: Peak) -> list[Point]:
    seeds = seeds_of(tables)
    plain = seeds[0]
    limits = Limits(
        flops=max(policy.max_recompute * int(tables.flops.sum()), plain.flops),
        length=(2 * policy.max_recompute) * len(plain.sequence) + 64,
        haste=min(max(len(plain.sequence) / (_FINELY_SEARCHED * policy.effort), 1), _MOST_HASTE),
    )
    seeds = [seed for seed in seeds if seed.flops <= limits.flops]
    descent = Descent(Facts(tables), limits)
    points: list[Point] = []
    for seed in seeds:
        _offer(points, seed)
    for seed in seeds:
        idle = 0
        for layout in descent.walk(seed):
            is_promising = _offer(points, layout) or _holds_less(points, layout)
            idle = 0 if is_promising else idle + 1
            if descent.trials * limits.haste > _TRIALS * policy.effort:
                return points
            if idle > _IDLE and seed is not plain:
                break
    return points


def _offer(points: list[Point], layout: Layout) -> bool:
    """Adds the layout to the frontier, if no plan there is as good."""
    as_cheap = bisect_right(points, layout.cost, key=lambda point: point.cost)
    if as_cheap and points[as_cheap - 1].peak <= layout.peak:
        return False
    cheaper = bisect_left(points, layout.cost, key=lambda point: point.cost)
    as_high = bisect_right(points, -layout.peak, key=lambda point: -point.peak)
    points[cheaper:as_high] = [Point.of(layout)]
    return True


def _holds_less(points: list[Point], layout: Layout) -> bool:
    """It saves less than any plan as cheap, so it may join the frontier with its spikes gone."""
    held = layout.held_bytes
    return all(point.held > held for point in points if point.cost <= layout.cost)
