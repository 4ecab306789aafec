"""From a policy and a budget to one checked plan."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from tightfit_graph import Problem, Schedule
from tightfit_remat._arrays.lifetimes import Lifetimes
from tightfit_remat._arrays.tables import Tables
from tightfit_remat._check import check
from tightfit_remat._plan.bound import lower_bound
from tightfit_remat._plan.chooser import Chooser
from tightfit_remat._plan.searches import Searches, searched
from tightfit_remat._plan.variants import Timeline, Variant, with_variants
from tightfit_remat._policies.peak.holding import holding_at_most
from tightfit_remat._policies.peak.search import Peak, Point
from tightfit_remat._share import Option
from tightfit_remat._simulate import simulate

Policy = Callable[[Problem], Schedule]

_COMPILERS_ERROR = 1.1
"""The most by which a compiler's peak has been seen above the model's, away from the floor."""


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
    """No schedule of the graphs considered costs less within the budget, in the same model."""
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
    beside: int = 0,
    searches: Searches | None = None,
) -> Plan:
    """The cheapest plan found within `budget` bytes. Raises `BudgetError` if none fits.

    `fraction` gives the budget as a share of the peak with no budget. `most_held` is for a graph
    that shares its step: it limits `Plan.held` as far as the floor allows, and widens the search to
    plans that hold little. With a `timeline`, peaks are the compiler's, and the choice is corrected
    against it a bounded number of times. The `peak` policy also chooses among `variants`, which it
    reads only if the problem's fastest plan does not fit and its largest values matter.

    `beside` is memory outside the step that counts against the budget as far as the floor allows.
    Calls that are given one dict as `searches` search no problem twice.
    """
    _validate(budget, fraction)
    problem, policy = problem.at(), policy or Peak()
    tables = Tables(problem, getattr(policy, "cost", "roofline"))
    if isinstance(policy, Peak):
        points = searched(tables, policy, most_held is not None, searches)
    else:
        check(problem, schedule := policy(problem))
        points = [Point.of(Lifetimes(tables, tables.sequence(schedule)))]
    chooser = Chooser({tables: timeline})
    if fraction is not None:
        budget = int(fraction * (chooser.peak(points[0]) + beside))
    aim = budget - beside if isinstance(budget, int) else budget
    if isinstance(policy, Peak) and (most_held is not None or chooser.is_tight(points[0], aim)):
        least_cost = partial(_least_cost, aim if most_held is None else None)
        points, read = with_variants(
            points, variants, policy, most_held is not None, least_cost, searches
        )
        chooser.timelines |= read
    options = tuple(Option(point.peak, point.held, point.cost) for point in points)
    if most_held is not None:
        points = holding_at_most(points, most_held)
    if budget == "min":
        point = points[-1]
        budget = chooser.peak(point) + beside
    else:
        point = points[0] if budget is None else chooser.within(points, budget, beside)

    tables, problem, schedule = point.tables, point.tables.problem, point.schedule
    asked, simulation = chooser.peak(point), simulate(problem, schedule)
    peak = asked if point in chooser.corrected else simulation.peak
    check(problem, schedule, budget, peak=peak)
    distinct = {problem.ops[op].name: int(problem.ops[op].flops) for op in schedule.ops}
    # A compiler that holds more than the model leaves the model's bound valid; one that holds less
    # is compared at the simulated peak of the plan that it allowed.
    room = max(point.peak, points[0].peak if budget is None else budget - beside)
    return Plan(
        schedule=schedule,
        budget=budget,
        peak=peak,
        held=point.held,
        cost=point.cost,
        lower_bound=min(lower_bound(each, room) for each in chooser.timelines),
        saved_bytes=simulation.saved_bytes,
        flops=simulation.flops,
        recomputed_flops=simulation.flops - sum(distinct.values()),
        options=options,
        variant=list(chooser.timelines).index(tables),
    )


def _least_cost(aim: object, points: list[Point]) -> float:
    """Of the plans that fit even if the compiler holds a good deal more than the model."""
    most = aim / _COMPILERS_ERROR if isinstance(aim, int) else -1
    return min((point.cost for point in points if point.peak <= most), default=math.inf)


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
