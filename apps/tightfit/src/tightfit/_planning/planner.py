"""One partition call: joint graph -> Problem -> checked plan -> forward and backward graphs."""

import copy
import math
import time
import warnings
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch.fx import GraphModule

import tightfit_remat as remat
from tightfit._planning.cache import PlanCache
from tightfit._planning.link import link_for
from tightfit._planning.sized import Sized, body_peak
from tightfit._planning.variants import JointVariant, JointVariants
from tightfit._spec.model import PipelineSpec, with_remat
from tightfit._stages.build import build_policy
from tightfit._stages.runtime import Runtime
from tightfit_graph import (
    Card,
    Collectives,
    Probe,
    Problem,
    Reckoner,
    Schedule,
    handing_over,
    offloading,
)
from tightfit_regional import Compiler, compiler
from tightfit_report import GraphReport, explain
from tightfit_step import Aim, Bucket, Devices, Overhead, spell_size

Sizes = Mapping[str, int]
Aiming = Callable[[Hashable, Devices, Overhead], Aim]
"""From a graph's key, its devices and the runtime's overhead to its aim."""

_NO_OVERHEAD = Overhead()


@dataclass(frozen=True)
class Planned:
    forward: GraphModule
    backward: GraphModule
    key: Hashable
    plan: remat.Plan
    overhead: Overhead
    waste: int
    """The part of the plan's peak that the allocator may add at worst, and mostly does not."""
    dropped: int
    """Bytes of the gradients that do not stay."""
    collectives: Collectives
    explain: Callable[[], GraphReport]
    ranges: Mapping[str, range]
    """The sizes that it may be used for."""
    guard: Callable[[], None]
    """Has Dynamo trace again outside those."""


class Planner:
    """Plans one joint graph, which it simplifies in place."""

    def __init__(
        self,
        spec: PipelineSpec,
        compiler: Compiler,
        runtime: Runtime,
        joint: GraphModule,
        num_fwd_outputs: int,
        static_inputs: Collection[int],
        *,
        so_far: Overhead = _NO_OVERHEAD,
        cached: bool = True,
        probed: bool = True,
        sharded: Collection[int] = (),
        takers: Mapping[int, tuple[int, bool]] | None = None,
        card: Card | None = None,
    ) -> None:
        """`so_far` is the runtime's overhead for earlier graphs. Without `probed` no op is run.

        `sharded` are the positions of the inputs that an engine gathers outside the graph.
        `takers` are the arguments that want their gradients early, as for `handing_over`.
        With `card`, which is not here, a graph of the CPU's tensors is planned for that.
        """
        self._start = time.perf_counter()
        self._spec, self._runtime, self._so_far, self._probed = spec, runtime, so_far, probed
        self._policy = build_policy(spec)
        budgeted = spec.remat.limit is not None
        self._devices = Devices.of(joint, budgeted=budgeted, has_arena=runtime.holds_memory)
        self._devices = replace(self._devices, is_absent=card is not None)
        self._variants = JointVariants(
            joint,
            compiler,
            num_fwd_outputs,
            static_inputs,
            spec.remat,
            may_tile=spec.remat.tile and isinstance(self._policy, remat.Peak),
            may_wait=not runtime.holds_memory,
            card=card,
        )
        self._joint, self._problem = joint, self._variants.traced.problem
        self._regather = partial(remat.regather, mode=spec.remat.regather, sharded=sharded)
        self._takers, self._searches = takers or {}, dict[Any, Any]()
        self.collectives = Collectives(joint)
        self._graph_safe = self._problem.device == "cuda" and runtime.holds_memory
        self._cache = PlanCache(joint, spec if cached else None, self._devices.allocator)

    def start(self, takers: Mapping[int, tuple[int, bool]], so_far: Overhead) -> None:
        """Before each partition, if the job may have changed since the planner was made."""
        self._takers, self._so_far, self._start = takers, so_far, self._start or time.perf_counter()

    def partition(
        self,
        aiming: Aiming | None,
        ceiling: Callable[[], float] = lambda: math.inf,
        at: Sizes | None = None,
    ) -> Planned:
        """`aiming` is None if there is no budget.

        It plans for larger sizes than it is `at`, or was traced at, if that peaks below `ceiling`.
        """
        at = at or {}
        symbols = tuple(replace(s, hint=at.get(s.name, s.hint)) for s in self._problem.symbols)
        bucket = Bucket(self._joint, replace(self._problem, symbols=symbols), aiming is not None)
        *larger, traced = bucket.candidates()
        least = 0.0  # The peak for each unit of the sizes, as far as a miss has shown.
        for sizes in larger:
            if least * (volume := math.prod(sizes.values())) >= ceiling():
                continue
            try:
                plan, variant, overhead = self._plan(sizes, aiming)
            except remat.BudgetError as error:
                least = error.floor / volume
                continue
            if plan.peak <= ceiling():
                break
            least = plan.peak / volume
        else:
            sizes, (plan, variant, overhead) = traced, self._plan(traced, aiming)
        recomputes = plan.variant > 0 or plan.cost > plan.options[0].cost
        forward, backward = self._variants.graphs(variant, plan.schedule, self._graph_safe)
        waste = self._devices.waste(variant.problem, plan.schedule)
        is_tight = plan.cost > plan.options[0].cost or plan.budget == plan.peak
        explained = partial(
            explain,
            variant.problem,
            replace(plan, peak=plan.peak - waste),
            planning_seconds=time.perf_counter() - self._start,
            sizes=sizes,
            unbounded=bucket.unbounded,
            unsplit=self._variants.why_whole() if is_tight and plan.wants_variants else (),
        )
        collectives = Collectives(variant.joint) if plan.variant else self.collectives
        key = self._key(sizes)
        storages, handovers = variant.problem.storages, variant.problem.handovers
        dropped = sum(int(storages[each.weight].bytes) for each in handovers if not each.stays)
        ranges, guard = bucket.ranges(sizes, recomputes), partial(bucket.guard, sizes, recomputes)
        self._start, self._devices = 0.0, replace(self._devices, started=0)
        return Planned(
            forward,
            backward,
            key,
            plan,
            overhead,
            waste,
            dropped,
            collectives,
            explained,
            ranges,
            guard,
        )

    def try_largest(self, largest: Mapping[int, int], aiming: Aiming) -> bool:
        """Raises if the graph cannot fit once its sides have grown. False if it has none such."""
        grown = Bucket(self._joint, self._problem, budgeted=False).grown(largest)
        try:
            return grown is not None and bool(self._plan(grown, aiming))
        except remat.BudgetError as error:
            message = f"A batch as large as remat.max_sizes allows would not fit. {error}"
            raise remat.BudgetError(message, error.floor) from None

    def aim(self, aiming: Aiming) -> Aim:
        """At the traced sizes, and beside the overhead of earlier graphs."""
        return aiming(self._key(self._problem.sizes()), self._devices, self._so_far)

    def problems(self) -> list[Problem]:
        """Those of all variants, as the policy would get them. Empty if a size is symbolic."""
        if self._problem.symbols:
            return []
        with self._probe({}, Aim()) as probe:
            sized = Sized(self._variants, {}, probe, self._devices, self._constrained, False)
            return [variant.problem for variant in sized.for_policy()]

    def _constrained(self, joint: GraphModule, problem: Problem) -> Problem:
        problem = handing_over(joint, problem, self._takers)
        if link := link_for(self._spec.remat, self._devices, self._variants.card):
            problem = offloading(joint, problem, link)
        return self._regather(problem)

    def _key(self, sizes: Sizes) -> Hashable:
        return hash((self._problem.storages, self._problem.ops, *sizes.items()))

    def _plan(
        self, sizes: Sizes, aiming: Aiming | None
    ) -> tuple[remat.Plan, JointVariant, Overhead]:
        def aim_beside(overhead: Overhead) -> Aim:
            return aiming(self._key(sizes), self._devices, overhead) if aiming else Aim()

        with self._probe(sizes, aim_beside(overhead := self._so_far)) as probe:
            sized = Sized(
                self._variants, sizes, probe, self._devices, self._constrained, self._graph_safe
            )
            if self._runtime.holds_memory:
                overhead = sized.make_room_for(self._runtime, overhead, every=aiming is not None)
            try:
                plan = self._within(sized, aim_beside(overhead), overhead)
            except remat.BudgetError as error:
                raise self._restated(error, overhead) from None
            return plan, sized[plan.variant], overhead

    def _probe(self, sizes: Sizes, aim: Aim) -> Probe:
        """On a card, measuring an op counts against the budget like anything else."""
        if card := self._variants.card:
            return Reckoner(sizes, card, self._variants.compiler.fusion)
        is_confined = aim != Aim() and self._problem.device != "cpu"
        limit = self._devices.usable() // 2 if self._probed else -1
        if is_confined and (spare := self._runtime.spare(self._so_far)) is not None:
            limit = min(limit, spare)
        compiled = partial(body_peak, self._variants.compiler, sizes)
        probe = Probe(
            sizes, limit=limit, timed=self._spec.remat.cost == "profile", compiled=compiled
        )
        if is_confined:
            kept_back = self._devices.started + aim.beside
            allowed = aim.budget - kept_back if isinstance(aim.budget, int) else 0
            problems = (
                handing_over(each.joint, each.problem.at(sizes), self._takers)
                for each in self._variants
            )
            probe.confine(allowed, aim.fraction or 0, problems)
        return probe

    def _within(self, sized: Sized, aim: Aim, overhead: Overhead) -> remat.Plan:
        """With room for what cuBLAS took in this step, if there is any. No floor counts that."""
        started = 0 if self._spec.remat.total else self._devices.started  # A total has counted it.
        if aim.fraction is not None and (started or overhead != _NO_OVERHEAD):
            unbudgeted = overhead.gross(self._solve(sized, Aim()).peak)
            allowed = overhead.allowance(int(aim.fraction * (unbudgeted + aim.beside)))
            aim = Aim(allowed, beside=aim.beside)
        if not (started and isinstance(aim.budget, int)):
            return self._solve(sized, aim)
        try:
            plan = self._solve(sized, replace(aim, budget=max(aim.budget - started, 0)))
        except remat.BudgetError:
            plan = self._solve(sized, aim)
            warnings.warn(
                f"cuBLAS has just taken {spell_size(started)} for good, as it does in any "
                "program's first step. The budget has no room for that, so it comes on top.",
                stacklevel=1,
            )
        return replace(plan, budget=aim.budget)

    def _solve(self, sized: Sized, aim: Aim) -> remat.Plan:
        def make() -> remat.Plan:
            first = next(rest := sized.for_policy())
            return remat.plan(
                first.problem,
                policy=self._policy,
                timeline=first.timeline,
                variants=rest,
                searches=self._searches,
                **vars(aim),
            )

        return self._cache.get(lambda index: sized[index].problem, aim, make)

    def _restated(self, error: remat.BudgetError, overhead: Overhead) -> remat.BudgetError:
        """The policy's refusal of an allowance, in terms of the whole budget."""
        message, floor = str(error), overhead.gross(error.floor)
        if overhead != _NO_OVERHEAD:
            message = (
                f"With the graph_tree runtime this step needs {spell_size(floor)}, of which "
                f"{floor - error.floor} bytes are the runtime's own. Raise the budget to that, "
                'or use budget="min" or the direct runtime.'
            )
        return remat.BudgetError("\n".join([message, *self._variants.why_whole()]), floor)


def as_traced(spec: PipelineSpec, graph: GraphModule, probed: bool) -> Planned:
    """The memory of a graph that needs no gradient, run op by op. Fusion mostly lowers it."""

    def policy(problem: Problem) -> Schedule:
        return Schedule(tuple(range(len(problem.ops))), problem.boundary)

    spec = with_remat(spec, policy=policy)
    graph = GraphModule(graph, copy.deepcopy(graph.graph))
    outputs = len(graph.graph.output_node().args[0])  # type: ignore[arg-type]
    planner = Planner(
        spec, compiler("eager"), Runtime(PipelineSpec()), graph, outputs, (), probed=probed
    )
    planned = planner.partition(lambda *_: Aim("min"))
    planned.guard()
    return planned
