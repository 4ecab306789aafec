"""The `peak` policy: for every peak, the cheapest schedule found.

Minimum cuts of `cost + price x saved bytes`, over a range of prices, choose what to save. A descent
from each then lowers the real peak, recomputing a value as often as pays. Nothing here sees a
budget, so more memory never gives a costlier plan. The result is not proven optimal: `lower_bound`
says how far off it can be.
"""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from tightfit_graph import Problem, Schedule
from tightfit_remat._arrays.lifetimes import Lifetimes
from tightfit_remat._arrays.parking import Parked, relief, transfers
from tightfit_remat._arrays.segments import with_cuts
from tightfit_remat._arrays.tables import Tables
from tightfit_remat._policies.peak.descent import Descent, Limits
from tightfit_remat._policies.peak.evict import TableLists
from tightfit_remat._policies.peak.seeds import seeds_of

_TRIALS = 2500
"""Schedules evaluated at an effort of 1, which keeps a search to seconds."""
_FINELY_SEARCHED = 2500
"""A graph of more ops than this, times the effort, is searched in fewer and longer steps."""
_LARGEST_STRIDE_SCALE = 4
"""Longer strides than this would leave gaps of several percent in the frontier."""
_IDLE = 6
"""A later descent is abandoned after this many steps in a row that add nothing to the frontier."""


@dataclass(frozen=True, eq=False)
class Point:
    """One plan of a frontier. `cost` is in seconds, or in FLOPs under the `flops` model."""

    peak: int
    held: int
    """The bytes kept from forward to backward: saved activations and outputs."""
    cost: float
    tables: Tables = field(repr=False)
    _sequence: NDArray[np.int32] = field(repr=False)
    parked: Parked | None = field(default=None, repr=False)

    @staticmethod
    def of(lifetimes: Lifetimes, parked: Parked | None = None) -> "Point":
        sequence, tables = lifetimes.sequence.astype(np.int32), lifetimes.tables
        if parked:
            return Point(parked.peak, parked.held, parked.cost, tables, sequence, parked)
        return Point(lifetimes.peak, lifetimes.held_bytes, lifetimes.cost, tables, sequence)

    def lifetimes(self, tables: Tables | None = None) -> Lifetimes:
        return Lifetimes(tables or self.tables, self._sequence.astype(np.int64))

    @property
    def schedule(self) -> Schedule:
        schedule, handovers = self.tables.schedule(self._sequence), self.tables.problem.handovers
        if not (handovers or self.parked):
            return schedule
        lifetimes = self.lifetimes()
        rows = self.parked.rows if self.parked else np.zeros((0, 5), np.int32)
        if handovers:
            schedule = with_cuts(lifetimes, lifetimes.profile - relief(lifetimes, rows))
        return replace(schedule, transfers=transfers(lifetimes, rows))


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
        """Returns the fastest schedule."""
        return frontier(problem, self)[0].schedule


def frontier(problem: Problem, policy: Peak | None = None) -> list[Point]:
    """Returns the plans that offload nothing, from the fastest to the one of lowest peak."""
    policy = policy or Peak()
    return search(Tables(problem.at(), policy.cost), policy)


def limits_of(plain: Lifetimes, policy: Peak) -> Limits:
    return Limits(
        flops=max(policy.max_recompute * int(plain.tables.flops.sum()), plain.flops),
        length=(2 * policy.max_recompute) * len(plain.sequence) + 64,
        stride_scale=min(
            max(len(plain.sequence) / (_FINELY_SEARCHED * policy.effort), 1), _LARGEST_STRIDE_SCALE
        ),
    )


def search(tables: Tables, policy: Peak) -> list[Point]:
    seeds = seeds_of(tables)
    plain = seeds[0]
    limits = limits_of(plain, policy)
    seeds = [seed for seed in seeds if seed.flops <= limits.flops]
    descent = Descent(TableLists(tables), limits)
    points: list[Point] = []
    for seed in seeds:
        _offer(points, seed)
    for seed in seeds:
        idle = 0
        for lifetimes in descent.walk(seed):
            is_promising = _offer(points, lifetimes) or _holds_less(points, lifetimes)
            idle = 0 if is_promising else idle + 1
            if descent.trials * limits.stride_scale > _TRIALS * policy.effort:
                return points
            if idle > _IDLE and seed is not plain:
                break
    return points


def _offer(points: list[Point], lifetimes: Lifetimes) -> bool:
    """Adds the schedule to the frontier, if no plan there is as good."""
    as_cheap = bisect_right(points, lifetimes.cost, key=lambda point: point.cost)
    if as_cheap and points[as_cheap - 1].peak <= lifetimes.peak:
        return False
    cheaper = bisect_left(points, lifetimes.cost, key=lambda point: point.cost)
    as_high = bisect_right(points, -lifetimes.peak, key=lambda point: -point.peak)
    points[cheaper:as_high] = [Point.of(lifetimes)]
    return True


def _holds_less(points: list[Point], lifetimes: Lifetimes) -> bool:
    """True if it saves less than every plan as cheap, so a lower peak may still follow."""
    held = lifetimes.held_bytes
    return all(point.held > held for point in points if point.cost <= lifetimes.cost)
