"""Plans for a graph that shares its step with later graphs.

The later graphs run between its forward and its backward, so the bytes that it holds in between
matter as much as its peak. A *ballast*, extra workspace at the boundary, stands for those graphs,
and makes the ordinary search trade cost for held bytes.
"""

import copy

import numpy as np

from tightfit_remat._arrays.tables import Tables
from tightfit_remat._policies.peak.search import Peak, Point, search


def search_holding(tables: Tables, policy: Peak) -> list[Point]:
    """Returns the `unbeaten` plans, the cheapest first."""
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
    """Returns the first plan, and those that no other beats in peak, held bytes and cost at once.

    The last is the floor: it has the least sum of peak and held bytes.
    """
    points = [points[0], *sorted(points[1:], key=_rank)]
    sizes = np.array([(point.peak, point.held) for point in points])
    points = [p for i, p in enumerate(points) if not (sizes[:i] <= sizes[i]).all(axis=1).any()]
    floor = min(points, key=lambda point: point.peak + point.held)
    return [*(point for point in points if point is not floor or point is points[0]), floor]


def holding_at_most(points: list[Point], most_held: int | None) -> list[Point]:
    """Returns the plans that hold at most `most_held`, by falling peak, and then the floor plan."""
    if most_held is None:
        return points
    frontier: list[Point] = []
    for point in points[:-1]:
        is_lower = not frontier or point.peak < frontier[-1].peak
        if point.held <= most_held and is_lower:
            frontier.append(point)
    return [*frontier, points[-1]]


def _rank(point: Point) -> tuple[float, int, int]:
    return point.cost, point.peak, point.held
