"""Plans for a graph that shares its step with later graphs.

Those run between its forward and its backward, so what it holds in between matters as much as its
peak. A ballast at the boundary stands for them, so the same search trades cost for held bytes.
"""

import copy

import numpy as np

from tightfit_remat._arrays.tables import Tables
from tightfit_remat._policies.peak.search import Peak, Point, search


def search_holding(tables: Tables, policy: Peak) -> list[Point]:
    """The `unbeaten` plans, the cheapest first."""
    points = search(tables, policy)
    top, low = points[0].peak, points[-1].peak
    for ballast in sorted({low, (low + top) // 2, top}):
        weighed = copy.copy(tables)
        weighed.workspace = tables.workspace.copy()
        weighed.workspace[tables.boundary_mark] = ballast
        found = search(weighed, policy)
        points += [Point.of(point.lifetimes(tables)) for point in found]
    return unbeaten([min(points, key=_rank), *points])


def unbeaten(points: list[Point]) -> list[Point]:
    """The first plan, and those that none beats in peak, held bytes and cost at once.

    The last is the floor: it has the least sum of peak and held bytes.
    """
    points = [points[0], *sorted(points[1:], key=_rank)]
    sizes = np.array([(point.peak, point.held) for point in points])
    points = [p for i, p in enumerate(points) if not (sizes[:i] <= sizes[i]).all(axis=1).any()]
    floor = min(points, key=lambda point: point.peak + point.held)
    return [*(point for point in points if point is not floor or point is points[0]), floor]


def holding_at_most(points: list[Point], most_held: int) -> list[Point]:
    """A frontier of falling peaks that ends at the floor, whatever the floor holds."""
    frontier: list[Point] = []
    for point in points[:-1]:
        is_lower = not frontier or point.peak < frontier[-1].peak
        if point.held <= most_held and is_lower:
            frontier.append(point)
    return [*frontier, points[-1]]


def _rank(point: Point) -> tuple[float, int, int]:
    return point.cost, point.peak, point.held
