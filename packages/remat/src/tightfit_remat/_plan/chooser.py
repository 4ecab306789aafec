"""Picks the plan of a frontier whose peak, as the compiler reports it, fits a budget.

Idea: start at the plan that the simulator would choose, and ask the compiler. If that plan is
over budget, move to smaller ones. Otherwise move to faster ones while the simulator's error allows.

Guarantee: the plan returned has been seen to fit, and more memory never gives a costlier one,
however the compiler errs. A larger budget starts no further down and takes every step up that a
smaller one takes. To jump over a plan would break that, since it might be the one that fits.

Limits: asking is slow, so only the cheapest plan in each band of peaks is tried. That leaves up to
a band of the budget unused, and takes one more question for each band that the simulator is off.
"""

import math
from collections.abc import Sequence
from typing import Literal

from tightfit_remat._arrays.tables import Tables
from tightfit_remat._check import check
from tightfit_remat._errors import below_floor
from tightfit_remat._plan.variants import Timeline
from tightfit_remat._policies.peak.search import Point
from tightfit_remat._simulate import simulate

_BAND = 1.02
"""The ratio of a band's highest peak to its lowest: about the simulator's usual error."""
_CLIFF = 1.03
"""A plan is tried in any case if the next one costs this many times as much."""
_TIED = 1 + 1e-5
"""The smallest plan whose cost ties with the fastest is tried too. Under `flops`, many tie."""
_FAR_OVER = 1.25
"""A simulated peak this many times the budget is not worth asking the compiler about."""


class Chooser:
    """Chooses plans, and caches the compiler's peaks. Every frontier must begin with `start`."""

    def __init__(self, timelines: dict[Tables, Timeline | None], start: Sequence[Point]) -> None:
        self.timelines, self._start = timelines, start
        self.corrected: dict[Point, int] = {}

    def peak(self, point: Point) -> int:
        timeline, problem = self.timelines[point.tables], point.tables.problem
        if timeline and point not in self.corrected:
            check(problem, point.schedule)
            if held := timeline(point.schedule):
                end = held[-1] + int(problem.epilogue)
                self.corrected[point] = max(*held, end) + problem.constants
            else:
                self.timelines[point.tables] = None
        return self.corrected.get(point, point.peak)

    def is_tight(self, fastest: Point, budget: int | Literal["min"] | None) -> bool:
        if not isinstance(budget, int):
            return budget == "min"
        is_far_over = fastest not in self.corrected and fastest.peak > _FAR_OVER * budget
        return is_far_over or self.peak(fastest) > budget

    def is_settled_at_the_start(self, budget: int | Literal["min"] | None) -> bool:
        if not isinstance(budget, int) or self._start[-1].peak > budget:
            return False
        return self.peak(self._nearest(self._start, budget)) <= budget

    def within(self, points: Sequence[Point], budget: int, beside: int) -> Point:
        """Returns the cheapest plan that fits with room for `beside`, or else the floor plan."""
        point = self._nearest(points, budget - beside)
        if self.peak(point) > budget:
            raise below_floor(
                budget, self.peak(point), simulate(point.tables.problem, point.schedule)
            )
        return point

    def _nearest(self, points: Sequence[Point], budget: int) -> Point:
        if self.corrected.get(points[0], math.inf) <= budget:
            return points[0]
        points = self._tried(points)
        floor = len(points) - 1
        index = next((i for i, point in enumerate(points) if point.peak <= budget), floor)
        if self.peak(points[index]) > budget:
            return next((p for p in points[index:] if self.peak(p) <= budget), points[floor])
        while index:
            point, faster = points[index], points[index - 1]
            if self.peak(point) + faster.peak - point.peak > budget or self.peak(faster) > budget:
                break
            index -= 1
        return points[index]

    def _tried(self, points: Sequence[Point]) -> Sequence[Point]:
        """Returns the plans worth asking the compiler about. They do not depend on the budget."""
        if not any(self.timelines.values()):
            return points
        bands = [int(math.log(point.peak + 1, _BAND)) for point in points]
        return [
            point
            for i, point in enumerate(points)
            if point in (points[0], self._start[-1], points[-1])
            or bands[i] != bands[i - 1]
            or points[i + 1].cost >= _CLIFF * point.cost
            or point.cost <= _TIED * points[0].cost < points[i + 1].cost
        ]
