"""Merges the frontiers of a problem and of its tiled variants into one."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from tightfit_graph import Problem, Schedule
from tightfit_remat._arrays.tables import Tables
from tightfit_remat._plan.searches import Searches, searched
from tightfit_remat._policies.peak.holding import unbeaten
from tightfit_remat._policies.peak.search import Peak, Point

Timeline = Callable[[Schedule], Sequence[int] | None]
"""Returns the bytes that the compiled schedule holds over time, until backward ends."""

_NEGLIGIBLE = 64
"""Values this many times smaller than the fastest plan's peak are not worth a second search."""
_SLIVER = 16
"""If tiling could free at most 1/16 of the fastest plan's peak, as in a deep and narrow model, its
gain is estimated from the untiled frontier before any variant is searched."""
_WORTH_REWRITING = 1.02
"""Searching a variant doubles the wait, and a smaller gain is within the cost model's error."""


@dataclass(frozen=True)
class Variant:
    """A rewritten problem that computes the same step."""

    problem: Problem
    timeline: Timeline | None = None


def needing_no_rewrite(points: list[Point]) -> list[Point]:
    """Returns the leading plans of a frontier, for which tiling would gain almost nothing.

    Tiling frees about a plan's peak less its held bytes, plus the largest value. The plan with that
    much more memory shows how much cost this would save.
    """
    largest = int(points[0].lifetimes().size.max(initial=0))
    for index, point in enumerate(points):
        freed = point.peak - point.held + largest
        roomier = points[bisect_left(points, -point.peak - freed, key=lambda each: -each.peak)]
        if freed * _SLIVER > points[0].peak or point.cost > _WORTH_REWRITING * roomier.cost:
            return points[: max(index, 1)]
    return points[:1]  # Tiling is always tried before the floor is reached.


def with_variants(
    points: list[Point],
    plain: list[Point],
    variants: Iterable[Variant],
    policy: Peak,
    is_holding: bool,
    least_cost: Callable[[list[Point]], float],
    searches: Searches,
) -> tuple[list[Point], dict[Tables, Timeline | None]]:
    """Returns `points` merged with the variants' plans, and the variants that were read.

    The `plain` points stay first, so nothing is rewritten without need, and no plan that follows
    them is cheaper. Each variant is taken to be tiled further than the one before. So reading stops
    at one that, with nothing recomputed, costs more than the `least_cost` of a plan that fits; and
    one that only has finer tiles is searched only if a tile sets the floor.
    """
    read: dict[Tables, Timeline | None] = {}
    found: list[Point] = []
    for variant in variants if is_holding or _has_values_to_shrink(points) else ():
        tables = Tables(variant.problem.at(), policy.cost)
        if found and tables.op_cost.sum() >= least_cost(points):
            break
        read[tables] = variant.timeline
        is_only_finer = found and _tiled(tables) <= _tiled(found[-1].tables)
        if is_only_finer and not _peaks_in_a_chunk(found[-1]):
            continue
        found = searched(tables, policy, is_holding, searches)
        dearer = [point for point in found if len(plain) == 1 or point.cost > plain[-1].cost]
        points = merged(points, dearer or found[-1:], is_holding)
    return points, read


def merged(points: list[Point], found: list[Point], is_holding: bool) -> list[Point]:
    """Returns one frontier of both lists, in which the first of `points` stays first."""
    rest = [*points[1:], *found]
    if is_holding:
        return unbeaten([points[0], *rest])
    points = points[:1]
    for point in sorted(rest, key=lambda point: (point.cost, point.peak)):
        points += [point] * (point.peak < points[-1].peak)
    return points


def _tiled(tables: Tables) -> Counter[tuple[str, str, str]]:
    return Counter((x.module, x.source, x.side) for x in tables.problem.ops if x.chunk is not None)


def _has_values_to_shrink(points: list[Point]) -> bool:
    """True if the largest values, which tiling shrinks, are large or live at the floor's peak."""
    lifetimes = points[-1].lifetimes()
    largest, worst = int(lifetimes.size.max(initial=0)), lifetimes.profile.argmax()
    is_live = (lifetimes.kernel[lifetimes.born] <= worst) & (
        worst <= lifetimes.kernel[lifetimes.last]
    )
    is_large = 2 * lifetimes.size >= largest
    return largest * _NEGLIGIBLE >= points[0].peak or bool((is_live & is_large).any())


def _peaks_in_a_chunk(point: Point) -> bool:
    tables, lifetimes = point.tables, point.lifetimes()
    worst = lifetimes.sequence[lifetimes.profile[lifetimes.kernel] == lifetimes.peak]
    return any(tables.problem.ops[op].chunk is not None for op in worst[worst < tables.start])
