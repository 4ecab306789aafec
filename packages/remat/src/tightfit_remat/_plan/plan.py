"""Runs a policy, and returns one checked plan for a budget."""

import json
import math
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Literal

from tightfit_graph import Problem, Schedule, Transfer
from tightfit_remat._arrays.lifetimes import Lifetimes
from tightfit_remat._arrays.tables import Tables
from tightfit_remat._check import check
from tightfit_remat._errors import BudgetError
from tightfit_remat._plan.bound import lower_bound
from tightfit_remat._plan.chooser import Chooser
from tightfit_remat._plan.searches import Searches, parking, searched
from tightfit_remat._plan.variants import (
    Timeline,
    Variant,
    merged,
    needing_no_rewrite,
    with_variants,
)
from tightfit_remat._policies.peak.holding import holding_at_most
from tightfit_remat._policies.peak.search import Peak, Point
from tightfit_remat._simulate import simulate
from tightfit_remat._step import Option

Policy = Callable[[Problem], Schedule]

_COMPILERS_ERROR = 1.1
"""The most by which a compiler's peak has been seen above the model's, away from the floor."""


@dataclass(frozen=True)
class Plan:
    schedule: Schedule
    budget: int | None
    """The budget in bytes, even if it was given as a fraction or as "min"."""
    peak: int
    held: int
    """The bytes kept from forward to backward: saved activations and outputs."""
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
    waiting: float = 0.0
    """The seconds of its transfers that compute does not hide."""
    wants_variants: bool = False
    """True if memory was short enough for a tiled variant to matter."""

    def to_json(self) -> str:
        """Returns the plan in an internal format, which only the same release is sure to read."""
        return json.dumps(asdict(self))

    @staticmethod
    def from_json(text: str) -> "Plan":
        fields = json.loads(text)
        stored = fields["schedule"]
        cuts = tuple((position, tuple(gradients)) for position, gradients in stored["cuts"])
        transfers = tuple(Transfer(**each) for each in stored["transfers"])
        schedule = Schedule(tuple(stored["ops"]), stored["boundary"], cuts, transfers)
        options = tuple(Option(**option) for option in fields["options"])
        return Plan(**fields | {"schedule": schedule, "options": options})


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
    """Returns the cheapest plan found within `budget` bytes. Raises `BudgetError` if none fits.

    `fraction` gives the budget as a share of the peak with no budget. `most_held` is for a graph
    that shares its step: it limits `Plan.held` as far as the floor allows, and widens the search to
    plans that hold little. With a `timeline`, peaks are the compiler's, and the plan is checked
    against those. The `peak` policy also chooses among `variants`, which it reads only if the
    problem's fastest plan does not fit and its largest values matter. If the problem has a `link`,
    it also chooses among plans that offload values.

    `beside` is memory outside the step that counts against the budget as far as the floor allows.
    `searches` is a cache: calls that share one dict search no problem twice.
    """
    _validate(budget, fraction)
    problem, policy = problem.at(), policy or Peak()
    searches, is_holding = {} if searches is None else searches, most_held is not None
    tables = Tables(problem, getattr(policy, "cost", "roofline"))
    if isinstance(policy, Peak):
        points = searched(tables, policy, is_holding, searches)
    else:
        check(problem, schedule := policy(problem))
        points = [Point.of(Lifetimes(tables, tables.sequence(schedule)))]
    plain = points[:1] if is_holding else needing_no_rewrite(points)
    chooser = Chooser({tables: timeline}, plain)
    if fraction is not None:
        budget = int(fraction * (chooser.peak(points[0]) + beside))
    aim = budget - beside if isinstance(budget, int) else budget
    frontiers = [points]
    is_tight = isinstance(policy, Peak) and (is_holding or chooser.is_tight(points[0], aim))
    if is_tight and not (is_holding or problem.link):
        is_tight = not chooser.is_settled_at_the_start(aim)
    if isinstance(policy, Peak) and is_tight:
        least_cost = partial(_least_cost, None if is_holding else aim)
        points, read = with_variants(
            points, plain, variants, policy, is_holding, least_cost, searches
        )
        chooser.timelines |= read
        frontiers = [points]
        if problem.link:
            found = [p for t in chooser.timelines for p in parking(t, policy, is_holding, searches)]
            frontiers.append(merged(points, found, is_holding))
    options = tuple(Option(point.peak, point.held, point.cost) for point in frontiers[-1])
    if budget == "min":
        point = min((each[-1] for each in frontiers), key=partial(_size, chooser, is_holding))
        budget = chooser.peak(point) + beside
    elif budget is None:
        point = holding_at_most(frontiers[-1], most_held)[0]
    else:
        point = _within(chooser, frontiers, budget, beside, most_held)

    traced_flops = _flops_once(problem)
    tables, problem, schedule = point.tables, point.tables.problem, point.schedule
    asked, simulation = chooser.peak(point), simulate(problem, schedule)
    peak = asked if point in chooser.corrected else simulation.peak
    check(problem, schedule, budget, peak=peak)
    # A compiler that holds more than the model leaves the model's bound valid; one that holds less
    # is compared at the simulated peak of the plan that it allowed.
    room = point.peak if budget is None else max(point.peak, budget - beside)
    room += problem.link.room if problem.link else 0  # as if all copies were hidden
    return Plan(
        schedule=schedule,
        budget=budget,
        peak=peak,
        held=point.held,
        cost=point.cost,
        lower_bound=min(lower_bound(each, room) for each in chooser.timelines),
        saved_bytes=simulation.saved_bytes,
        flops=simulation.flops,
        # A tile loop may repeat work inside itself, which shows only beside the traced graph.
        recomputed_flops=simulation.flops - min(_flops_once(problem, schedule.ops), traced_flops),
        options=options,
        variant=list(chooser.timelines).index(tables),
        waiting=point.parked.waiting if point.parked else 0.0,
        wants_variants=is_tight,
    )


def _flops_once(problem: Problem, indices: Iterable[int] | None = None) -> int:
    """Returns the FLOPs of these ops, or of all, if each call runs once."""
    ops = problem.ops if indices is None else (problem.ops[index] for index in indices)
    return sum({op.name: int(op.flops) for op in ops}.values())


def _within(
    chooser: Chooser, frontiers: list[list[Point]], budget: int, beside: int, most_held: int | None
) -> Point:
    """Chooses from each frontier and returns the best, since one choice may skip a good plan."""
    found, refusals = [], []
    for points in frontiers:
        try:
            found.append(chooser.within(holding_at_most(points, most_held), budget, beside))
        except BudgetError as error:
            refusals.append(replace(error))  # Its traceback would hold this frame, in a cycle.
    if not found:
        raise replace(min(refusals, key=lambda error: error.floor))

    def rank(point: Point) -> tuple[int, int, float]:
        held = 0 if most_held is None else point.held - most_held
        return max(chooser.peak(point) + beside - budget, 0), max(held, 0), point.cost

    return min(found, key=rank)


def _size(chooser: Chooser, is_holding: bool, point: Point) -> int:
    return chooser.peak(point) + point.held * is_holding


def _least_cost(aim: object, points: list[Point]) -> float:
    """Returns the least cost of a plan that fits even if the compiler's peak is much higher."""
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
