"""From a policy and a budget to one checked plan."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from tightfit_graph import Problem, Schedule
from tightfit_remat._bound import lower_bound
from tightfit_remat._check import check
from tightfit_remat._errors import below_floor
from tightfit_remat._holding import holding_at_most, search_holding
from tightfit_remat._layout import Layout
from tightfit_remat._peak import Peak, Point, search
from tightfit_remat._share import Option
from tightfit_remat._simulate import simulate
from tightfit_remat._tables import Tables

Policy = Callable[[Problem], Schedule]
Timeline = Callable[[Schedule], Sequence[int] | None]
"""A compiler's account of the bytes that a schedule holds over time, ending after backward."""

_CORRECTIONS = 3
_CLOSE_ENOUGH = 0.98


@dataclass(frozen=True)
class Variant:
    """A rewritten problem that computes the same step."""

    problem: Problem
    timeline: Timeline | None = None


@dataclass(frozen=True)
class Plan:
    schedule: Schedule
    budget: int | None
    """In bytes, however it was given."""
    peak: int
    held: int
    """What stays from forward to backward: saved values and outputs."""
    cost: float
    """In seconds, or in FLOPs under the `flops` model."""
    lower_bound: float
    """No schedule of this joint graph within the budget costs less, in the same model."""
    saved_bytes: int
    flops: int
    recomputed_flops: int
    options: tuple[Option, ...]
    """The simulated frontier that it was chosen from, fastest first. The last is the floor."""
    variant: int = 0
    """What the schedule runs: 0 for the problem itself, 1 for its first variant, and so on."""


def plan(
    problem: Problem,
    budget: int | Literal["min"] | None = None,
    *,
    policy: Policy | None = None,
    fraction: float | None = None,
    most_held: int | None = None,
    timeline: Timeline | None = None,
    variants: Iterable[Variant] = (),
) -> Plan:
    """The cheapest plan found within `budget` bytes. Raises `BudgetError` if none fits.

    `fraction` gives the budget as a share of the peak with no budget. `most_held` is for a graph
    that shares its step: it limits `Plan.held` as far as the floor allows, and widens the search to
    plans that hold little. With a `timeline`, peaks are the compiler's, and the choice is corrected
    against it a bounded number of times.
    """
    _validate(budget, fraction)
    problem, policy = problem.at(), policy or Peak()
    tables = Tables(problem, getattr(policy, "cost", "roofline"))
    if isinstance(policy, Peak):
        points = (search if most_held is None else search_holding)(tables, policy)
    else:
        check(problem, schedule := policy(problem))
        points = [Point.of(Layout(tables, tables.sequence(schedule)))]
    options = tuple(Option(point.peak, point.held, point.cost) for point in points)
    if most_held is not None:
        points = holding_at_most(points, most_held)
    chooser = _Chooser(problem, points, timeline)
    if fraction is not None:
        budget = int(fraction * chooser.peak(0))
    if budget == "min":
        index = len(points) - 1
        budget = chooser.peak(index)
    else:
        index = 0 if budget is None else chooser.within(budget)

    point, schedule = points[index], points[index].schedule
    check(problem, schedule, budget, peak=chooser.corrected.get(index))
    simulation = simulate(problem, schedule)
    # A compiler that holds more than the model leaves the model's bound valid; one that holds less
    # is compared at the simulated peak of the plan that it allowed.
    room = max(point.peak, points[0].peak if budget is None else budget)
    return Plan(
        schedule=schedule,
        budget=budget,
        peak=chooser.peak(index),
        held=point.held,
        cost=point.cost,
        lower_bound=lower_bound(tables, room),
        saved_bytes=simulation.saved_bytes,
        flops=simulation.flops,
        recomputed_flops=simulation.flops - int(tables.flops[list(set(schedule.ops))].sum()),
        options=options,
    )


def _validate(budget: object, fraction: float | None) -> None:
    is_bytes = isinstance(budget, int) and not isinstance(budget, bool) and budget >= 0
    if not (is_bytes or budget in (None, "min")):
        raise ValueError(
            f'The budget {budget!r} is not a whole number of bytes, "min" or None. '
            "Give a share of the unbudgeted peak as fraction=."
        )
    if fraction is not None and (budget is not None or not fraction > 0):
        raise ValueError(
            f"The fraction is {fraction} and the budget {budget!r}. "
            "Give either a budget, or a fraction above 0."
        )


class _Chooser:
    def __init__(
        self, problem: Problem, points: Sequence[Point], timeline: Timeline | None
    ) -> None:
        self.corrected: dict[int, int] = {}
        self._problem, self._points, self._timeline = problem, points, timeline

    def peak(self, index: int) -> int:
        if self._timeline and index not in self.corrected:
            schedule = self._points[index].schedule
            check(self._problem, schedule)
            if held := self._timeline(schedule):
                end = held[-1] + int(self._problem.epilogue)
                self.corrected[index] = max(*held, end) + self._problem.constants
            else:
                self._timeline = None
        return self.corrected.get(index, self._points[index].peak)

    def within(self, budget: int) -> int:
        """Aims by the model, and shifts its aim by each error that the compiler reveals."""
        points, floor = self._points, len(self._points) - 1
        over, fits, aim = -1, floor + 1, budget
        for _ in range(_CORRECTIONS):
            index = next((i for i, point in enumerate(points) if point.peak <= aim), floor)
            if index >= fits or over + 1 >= fits:
                break
            index = max(index, over + 1)
            peak = self.peak(index)
            over, fits = (over, index) if peak <= budget else (index, fits)
            if budget * _CLOSE_ENOUGH <= peak <= budget:
                break
            aim = points[index].peak + budget - peak
        # Still over: leave a margin that grows fourfold, which reaches the floor in a few rounds.
        margin = 0.01
        while fits > floor and over < floor:
            lower = (i for i in range(over + 1, floor) if points[i].peak <= aim * (1 - margin))
            index = next(lower, floor)
            over, fits = (over, index) if self.peak(index) <= budget else (index, fits)
            aim, margin = points[index].peak + budget - self.peak(index), margin * 4
        if fits > floor:
            live = simulate(self._problem, points[floor].schedule).live
            raise below_floor(budget, self.peak(floor), live)
        return fits
