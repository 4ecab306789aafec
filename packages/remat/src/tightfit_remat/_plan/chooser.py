"""Picks the plan of a frontier that fits a budget by the compiler's own account.

Asking the compiler is slow, and its peak differs from the simulator's by an error that changes
little between neighbouring plans. So each answer shifts the aim by that error. The plan returned
has been seen to fit. A cheaper one that would also fit may be missed.
"""

from collections.abc import Sequence
from typing import Literal

from tightfit_remat._arrays.tables import Tables
from tightfit_remat._check import check
from tightfit_remat._errors import below_floor
from tightfit_remat._plan.variants import Timeline
from tightfit_remat._policies.peak.search import Point
from tightfit_remat._simulate import simulate

_CORRECTIONS = 3
"""Rounds of aiming. Each lowers a whole step, and the compiler's error changes little by plan."""
_CLOSE_ENOUGH = 0.98
"""A plan that uses this share of the budget leaves too little to be worth another round."""
_FAR_OVER = 1.25
"""A simulated peak this many times the budget is not worth asking the compiler about."""


class Chooser:
    def __init__(self, timelines: dict[Tables, Timeline | None]) -> None:
        self.timelines = timelines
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

    def within(self, points: Sequence[Point], budget: int, beside: int) -> Point:
        """With room for `beside`, or else the floor."""
        point = self._nearest(points, budget - beside)
        if self.peak(point) > budget:
            raise below_floor(
                budget, self.peak(point), simulate(point.tables.problem, point.schedule)
            )
        return point

    def _nearest(self, points: Sequence[Point], budget: int) -> Point:
        """Aims by the model, and shifts its aim by each error that the compiler reveals."""
        floor = len(points) - 1
        over, fits, aim = -1, floor + 1, budget
        if points[0] in self.corrected:
            over, fits = (-1, 0) if self.corrected[points[0]] <= budget else (0, fits)
        for _ in range(_CORRECTIONS):
            index = next((i for i, point in enumerate(points) if point.peak <= aim), floor)
            if index >= fits or over + 1 >= fits:
                break
            index = max(index, over + 1)
            peak = self.peak(points[index])
            over, fits = (over, index) if peak <= budget else (index, fits)
            if budget * _CLOSE_ENOUGH <= peak <= budget:
                break
            aim = points[index].peak + budget - peak
        # Still over: leave a margin that grows fourfold, which reaches the floor in a few rounds.
        margin = 0.01
        while fits > floor and over < floor:
            lower = (i for i in range(over + 1, floor) if points[i].peak <= aim * (1 - margin))
            index = next(lower, floor)
            peak = self.peak(points[index])
            over, fits = (over, index) if peak <= budget else (index, fits)
            aim, margin = points[index].peak + budget - peak, margin * 4
        return points[min(fits, floor)]
