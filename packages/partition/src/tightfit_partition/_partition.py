"""Chooses a checked plan for an analysed graph, and writes its forward and backward graphs."""

import copy
import math
import time
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch.fx import GraphModule

import tightfit_regional
import tightfit_remat as remat
from tightfit_graph import Collectives, Problem, Schedule
from tightfit_partition._analysis import Analysis, Request, Sizes, analyse, probe_for, sized
from tightfit_partition._buckets import Bucket
from tightfit_partition._settings import Settings
from tightfit_partition._sized import Sized
from tightfit_partition._variants import JointVariant
from tightfit_remat import Aim, BudgetError, format_size
from tightfit_report import GraphReport, explain
from tightfit_step import Overhead

_TRIES = 3
"""How many smaller values of a size are planned, to name one that fits in a refusal."""
_SHORT_OF = 0.97
"""Each is this share of what would fit if the floor were proportional to it."""


@dataclass(frozen=True)
class Planned:
    """A checked plan, and the two graphs that run it."""

    forward: GraphModule
    backward: GraphModule
    key: Hashable
    """The same for each plan of the same graph at the same sizes."""
    plan: remat.Plan
    overhead: Overhead
    waste: int
    """The part of the plan's peak that the allocator may add at worst, and mostly does not."""
    dropped: int
    """The bytes of the gradients that do not stay."""
    collectives: Collectives
    explain: Callable[[], GraphReport]
    ranges: Mapping[str, range]
    """The values of each symbolic size that it may be used for."""
    guard: Callable[[], None]
    """Has Dynamo trace again outside those ranges."""


def solve(
    variants: Iterable[remat.Variant],
    aim: Aim,
    settings: Settings,
    searches: dict[Any, Any] | None = None,
) -> remat.Plan:
    """Returns the cheapest plan found for any variant. Later ones are read only if needed."""
    first = next(rest := iter(variants))
    return remat.plan(
        first.problem,
        policy=settings.policy,
        timeline=first.timeline,
        variants=rest,
        searches=searches,
        **vars(aim),
    )


def partition(analysis: Analysis, request: Request) -> Planned:
    """Plans for the top of a range of sizes, or nearer the present ones if that does not fit."""
    start, variants = time.perf_counter() - analysis.seconds, analysis.variants
    joint, problem = variants.traced.joint, variants.traced.problem
    symbols = tuple(replace(s, hint=request.sizes.get(s.name, s.hint)) for s in problem.symbols)
    bucket = Bucket(joint, replace(problem, symbols=symbols), request.aiming is not None)
    *larger, present = bucket.candidates()
    least = 0.0  # The peak for each unit of the sizes, as far as a miss has shown.
    for sizes in larger:
        if least * (volume := math.prod(sizes.values())) >= request.ceiling():
            continue
        try:
            plan, variant, overhead = _plan(analysis, request, sizes)
        except BudgetError as error:
            least = error.floor / volume
            continue
        if plan.peak <= request.ceiling():
            break
        least = plan.peak / volume
    else:
        try:
            sizes, (plan, variant, overhead) = present, _plan(analysis, request, present)
        except BudgetError as error:
            raise _with_sizes_that_fit(error, analysis, request, present) from None

    is_costlier = plan.cost > plan.options[0].cost
    recomputes, is_tight = is_costlier or plan.variant > 0, is_costlier or plan.budget == plan.peak
    forward, backward = variants.graphs(variant, plan.schedule)
    waste = analysis.devices.waste(variant.problem, plan.schedule)
    storages, handovers = variant.problem.storages, variant.problem.handovers
    return Planned(
        forward,
        backward,
        key=_key(analysis, sizes),
        plan=plan,
        overhead=overhead,
        waste=waste,
        dropped=sum(int(storages[each.weight].bytes) for each in handovers if not each.stays),
        collectives=Collectives(variant.joint) if plan.variant else analysis.collectives,
        explain=partial(
            explain,
            variant.problem,
            replace(plan, peak=plan.peak - waste),
            planning_seconds=time.perf_counter() - start,
            sizes=sizes,
            unbounded=bucket.unbounded,
            unsplit=variants.why_whole() if is_tight and plan.wants_variants else (),
        ),
        ranges=bucket.ranges(sizes, recomputes),
        guard=partial(bucket.guard, sizes, recomputes),
    )


def check_largest(
    analysis: Analysis,
    request: Request,
    largest: Mapping[int, int],
    causes: tuple[str, ...] = ("That is for a batch as large as remat.max_sizes allows.",),
) -> bool:
    """Raises if the graph cannot fit once each side has grown to its value in `largest`.

    Returns False if none of those sides is symbolic in the graph, so that nothing was checked.
    """
    traced = analysis.variants.traced
    if (grown := Bucket(traced.joint, traced.problem, budgeted=False).grown(largest)) is None:
        return False
    try:
        _plan(analysis, request, grown)
    except BudgetError as error:
        advised = _with_sizes_that_fit(error, analysis, request, grown)
        raise replace(advised, causes=(*causes, *error.causes)) from None
    return True


def _with_sizes_that_fit(
    error: BudgetError, analysis: Analysis, request: Request, sizes: Sizes
) -> BudgetError:
    """Returns the refusal with a value of each symbolic size at which planning succeeds."""
    found = []
    for name in (s.name for s in analysis.variants.traced.problem.symbols if s.hint is not None):
        size, floor, fixed = sizes[name], error.floor, dict(error.live).get("new gradients", 0)
        for _ in range(_TRIES if error.limit and error.limit > fixed else 0):
            share = ((error.limit or 0) - fixed) / (floor - fixed)
            if (size := min(int(size * share * _SHORT_OF), size - 1)) < 2:
                break
            try:
                _plan(analysis, request, {**sizes, name: size})
            except BudgetError as again:
                floor = max(again.floor, (error.limit or 0) + 1)
            else:
                found.append(f"lower the batch's size of {sizes[name]} to {size}, which fits")
                break
    others = (each for each in error.remedies if each not in BudgetError.remedies)
    return replace(error, remedies=(*others, *found)) if found else error


def plan_as_traced(
    graph: GraphModule, settings: Settings, request: Request | None = None
) -> Planned:
    """Returns the plan that runs a graph with no backward op by op. Fusion mostly needs less."""

    def policy(problem: Problem) -> Schedule:
        return Schedule(tuple(range(len(problem.ops))), problem.boundary)

    eager = tightfit_regional.compiler("eager")
    settings = replace(
        settings, policy=policy, compiler=eager, arena=None, card=None, cache_key=None
    )
    graph = GraphModule(graph, copy.deepcopy(graph.graph))
    outputs = len(graph.graph.output_node().args[0])  # type: ignore[arg-type]
    return partition(analyse(graph, settings, outputs), request or Request(lambda *_: Aim("min")))


def _key(analysis: Analysis, sizes: Sizes) -> Hashable:
    problem = analysis.variants.traced.problem
    return hash((problem.storages, problem.ops, *sizes.items()))


def _plan(
    analysis: Analysis, request: Request, sizes: Sizes
) -> tuple[remat.Plan, JointVariant, Overhead]:
    aiming, key, overhead = request.aiming, _key(analysis, sizes), request.overhead

    def aim() -> Aim:
        return aiming(key, analysis.devices, overhead) if aiming else Aim()

    with probe_for(analysis, request, sizes, aim()) as probe:
        problems = sized(analysis, request, sizes, probe)
        if arena := analysis.settings.arena:
            overhead = problems.make_room_for(arena, overhead, every=aiming is not None)
        within = aim()
        try:
            plan = _beside_libraries(analysis, problems, within, overhead, request.libraries)
        except BudgetError as error:
            raise _restated(error, overhead, analysis.variants.why_whole()) from None
        return plan, problems[plan.variant], overhead


def _beside_libraries(
    analysis: Analysis, problems: Sized, aim: Aim, overhead: Overhead, earlier: int
) -> remat.Plan:
    """Returns a plan that leaves room for what cuBLAS has just taken, if it can."""

    def solved(aim: Aim) -> remat.Plan:
        make = partial(solve, problems.for_policy(), aim, analysis.settings, analysis.searches)
        return analysis.cache.get(lambda index: problems[index].problem, aim, make)

    started = 0 if analysis.settings.is_total else analysis.devices.started + earlier
    if aim.fraction is not None and (started or overhead != Overhead()):
        unbudgeted = overhead.gross(solved(Aim()).peak)
        allowed = overhead.allowance(int(aim.fraction * (unbudgeted + aim.beside)))
        aim = Aim(allowed, beside=aim.beside)
    if not (started and isinstance(aim.budget, int)):
        return solved(aim)
    try:
        plan = solved(replace(aim, budget=max(aim.budget - started, 0)))
    except BudgetError:
        plan = solved(aim)
        warnings.warn(
            f"cuBLAS has just taken {format_size(started)} for good, as it does in any "
            "program's first step. The budget has no room for that, so it comes on top.",
            stacklevel=1,
        )
    return replace(plan, budget=aim.budget)


def _restated(error: BudgetError, overhead: Overhead, why_whole: list[str]) -> BudgetError:
    """Returns the policy's refusal in terms of the whole budget, with the runtime's part."""
    error = replace(error, causes=(*error.causes, *why_whole))
    if overhead == Overhead():
        return error
    floor = overhead.gross(error.floor)
    cause = f"With graph_tree, {format_size(floor - error.floor)} of that are the runtime's own."
    return replace(
        error,
        floor=floor,
        limit=error.limit and overhead.gross(error.limit),
        causes=(cause, *error.causes),
        remedies=("use the direct runtime", *error.remedies),
    )
