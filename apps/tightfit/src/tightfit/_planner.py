"""One partition call: joint graph -> Problem -> checked plan -> forward and backward graphs."""

import copy
import re
import time
import warnings
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Literal, TypeVar

import torch
from torch.fx import GraphModule

import tightfit_remat as remat
from tightfit._allocator import Allocator, expand_segments
from tightfit._buckets import Bucket
from tightfit._budget import spell_size
from tightfit._forms import Form, Forms
from tightfit._free_memory import auto_budget
from tightfit._libraries import start_cublas, warn_of_cudnn_benchmark
from tightfit._plan_cache import PlanCache
from tightfit._runtime import Runtime
from tightfit._spec import PipelineSpec, with_remat
from tightfit._stages import build_policy
from tightfit_graph import Collectives, Probe, Problem, Schedule
from tightfit_regional import Compiler, compiler
from tightfit_report import GraphReport, explain

Sizes = Mapping[str, int]
_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Aim:
    """The arguments of `tightfit_remat.plan` that say how much memory a graph may use."""

    budget: int | Literal["min"] | None = None
    fraction: float | None = None
    most_held: int | None = None


Devices = frozenset[torch.device]
Aiming = Callable[[Hashable, Devices], Aim]
"""From a graph's key and its devices to its aim."""


@dataclass(frozen=True)
class Planned:
    forward: GraphModule
    backward: GraphModule
    key: Hashable
    plan: remat.Plan
    problem: Problem
    """The one that the plan's schedule runs, at `sizes`."""
    sizes: Sizes
    unbounded: tuple[str, ...]
    seconds: float
    collectives: Collectives
    waste: int
    """The part of the plan's peak that the allocator may add at worst, and mostly does not."""

    def explained(self) -> GraphReport:
        return explain(
            self.problem,
            replace(self.plan, peak=self.plan.peak - self.waste),
            planning_seconds=self.seconds,
            sizes=self.sizes,
            unbounded=self.unbounded,
        )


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
        cached: bool = True,
        probed: bool = True,
        sharded: Collection[int] = (),
    ) -> None:
        """Without `probed` no op is run, and workspace is estimated.

        `sharded` are the positions of the inputs that an engine gathers outside the graph.
        """
        self._start = time.perf_counter()
        self._spec, self._compiler, self._runtime = spec, compiler, runtime
        self._joint, self._static, self._probed = joint, static_inputs, probed
        self._policy = build_policy(spec)
        may_split = spec.remat.split_loss and isinstance(self._policy, remat.Peak)
        self._devices = _devices(joint)
        cards = [device for device in self._devices if device.type == "cuda"]
        self._allocator = Allocator(expands=True)
        self._started = 0
        if cards and spec.remat.budget:
            allocator = expand_segments(cards[0])
            # An arena is one block, which the runtime's own reserve covers.
            self._allocator = self._allocator if runtime.holds_memory else allocator
            targets = {str(node.target) for node in joint.graph.nodes}
            if any(re.search(r"mm\b", target) for target in targets):
                self._started = start_cublas(cards)
            if any("convolution" in target for target in targets):
                warn_of_cudnn_benchmark()
        self._forms = Forms(joint, compiler, num_fwd_outputs, static_inputs, may_split)
        self._problem = self._forms.traced.problem
        self._sharded = sharded
        self.collectives = Collectives(joint)
        self._graph_safe = self._problem.device == "cuda" and runtime.holds_memory
        self._cache = PlanCache(joint, spec if cached else None, self._allocator)

    def partition(self, aiming: Aiming | None) -> Planned:
        """`aiming` is None if there is no budget."""
        bucket = Bucket(self._joint, self._problem, budgeted=aiming is not None)
        *larger, traced = bucket.candidates()
        for sizes in larger:
            try:
                plan, problem = self._plan(sizes, aiming)
                break
            except remat.BudgetError:
                continue
        else:
            sizes, (plan, problem) = traced, self._plan(traced, aiming)
        bucket.guard(sizes, recomputes=plan.variant > 0 or plan.cost > plan.options[0].cost)
        form = Form(_nth(self._forms, plan.variant).joint, problem)
        forward, backward = self._forms.graphs(form, plan.schedule, self._graph_safe)
        seconds = time.perf_counter() - self._start
        key = self._key(sizes)
        return Planned(
            forward,
            backward,
            key,
            plan,
            problem,
            sizes,
            bucket.unbounded,
            seconds,
            Collectives(form.joint) if plan.variant else self.collectives,
            self._waste(problem, plan.schedule),
        )

    def try_largest(self, largest: Mapping[int, int], aiming: Aiming) -> bool:
        """Raises if the graph cannot fit once its sides have grown. False if it has none such."""
        grown = Bucket(self._joint, self._problem, budgeted=False).grown(largest)
        try:
            return grown is not None and bool(self._plan(grown, aiming))
        except remat.BudgetError as error:
            message = f"A batch as large as remat.max_sizes allows would not fit. {error}"
            raise remat.BudgetError(message, error.floor) from None

    def _key(self, sizes: Sizes) -> Hashable:
        return hash((self._problem.storages, self._problem.ops, *sizes.items()))

    def _plan(self, sizes: Sizes, aiming: Aiming | None) -> tuple[remat.Plan, Problem]:
        devices, runtime = self._devices, self._runtime
        limit = auto_budget(devices, reserve=0) // 2 if self._probed else -1
        confined = aiming is not None and self._problem.device != "cpu"
        if confined and runtime.spare is not None:
            limit = min(limit, runtime.spare)
        with Probe(sizes, limit=limit, timed=self._spec.remat.cost == "profile") as probe:
            if aiming and confined:
                aim = aiming(self._key(sizes), devices)
                allowed = aim.budget - self._started if isinstance(aim.budget, int) else 0
                probe.confine(allowed, aim.fraction or 0, (form.problem for form in self._forms))
            made: dict[int, remat.Variant] = {}

            def variants() -> Iterator[remat.Variant]:
                for index, form in enumerate(self._forms):
                    if index not in made:
                        made[index] = self._variant(form, sizes, probe)
                    yield made[index]

            if runtime.holds_memory:
                met = zip(self._forms if aiming else [self._forms.traced], variants(), strict=False)
                forms = [(form.joint, each.problem) for form, each in met]
                for index, extra in enumerate(runtime.meet(forms, self._static)):
                    problem = made[index].problem
                    ops = tuple(replace(op, workspace=0) for op in problem.ops)
                    problem = replace(problem, ops=ops, constants=problem.constants + extra)
                    made[index] = replace(made[index], problem=problem)
            aim = aiming(self._key(sizes), devices) if aiming else Aim()
            if runtime.holds_memory and aim.fraction is not None:
                unbudgeted = runtime.gross(self._solve(variants, Aim()).peak)
                aim = Aim(runtime.allowance(int(aim.fraction * unbudgeted)))
            try:
                plan = self._beside_cublas(variants, aim)
            except remat.BudgetError as error:
                raise runtime.restated(error) from None
            return plan, _nth(variants(), plan.variant).problem

    def _variant(self, form: Form, sizes: Sizes, probe: Probe) -> remat.Variant:
        """One form as the policy sees it: with integer sizes, and all its constraints."""

        def timeline(schedule: Schedule) -> list[int] | None:
            graphs = self._forms.graphs(Form(form.joint, asked), schedule, self._graph_safe)
            workspace = (lambda *_: 0) if self._runtime.holds_memory else probe.workspace
            if (account := self._forms.timeline(graphs, sizes, workspace)) is None:
                return None
            held = [size for _, size in account]
            if any(name == "?" for name, _ in account):
                held.insert(0, remat.simulate(asked, schedule).peak - asked.constants)
            # The compiler's buffers are taken to waste what the simulator's do.
            waste = self._waste(asked, schedule)
            return [size + waste for size in held]

        asked = probe.refine(form.joint, form.problem)
        if self._graph_safe:
            asked = _drawing_at_most_twice(asked)
        asked = remat.regather(asked, self._spec.remat.regather, sharded=self._sharded)
        return remat.Variant(asked, timeline if self._compiler.has_timeline else None)

    def _waste(self, problem: Problem, schedule: Schedule) -> int:
        if self._allocator.is_exact:
            return 0
        taken = remat.simulate(_in_blocks(problem, self._allocator), schedule)
        return taken.peak - remat.simulate(problem, schedule).peak

    def _beside_cublas(
        self, variants: Callable[[], Iterator[remat.Variant]], aim: Aim
    ) -> remat.Plan:
        """Leaves room for what cuBLAS took in this step. The floor does not count that."""
        if not self._started or aim.budget == "min" or aim == Aim():
            return self._solve(variants, aim)
        budget = aim.budget or int((aim.fraction or 1) * self._solve(variants, Aim()).peak)
        try:
            plan = self._solve(variants, Aim(max(budget - self._started, 0)))
        except remat.BudgetError:
            plan = self._solve(variants, aim)
            warnings.warn(
                f"cuBLAS has just taken {spell_size(self._started)} for good, as it does in any "
                "program's first step. The budget has no room for that, so it comes on top.",
                stacklevel=1,
            )
        return replace(plan, budget=budget)

    def _taken(self, variant: remat.Variant) -> remat.Variant:
        """With each size as the most that the allocator may hand out for it."""
        if self._allocator.is_exact:
            return variant
        return replace(variant, problem=_in_blocks(variant.problem, self._allocator))

    def _solve(self, variants: Callable[[], Iterator[remat.Variant]], aim: Aim) -> remat.Plan:
        def make() -> remat.Plan:
            first = next(rest := map(self._taken, variants()))
            return remat.plan(
                first.problem,
                policy=self._policy,
                timeline=first.timeline,
                variants=rest,
                **vars(aim),
            )

        return self._cache.get(lambda index: _nth(variants(), index).problem, vars(aim), make)


def _nth(items: Iterable[_Item], index: int) -> _Item:
    return list(islice(items, index + 1))[index]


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
    return planner.partition(lambda key, devices: Aim())


def _drawing_at_most_twice(problem: Problem) -> Problem:
    """The graph-safe form replays a draw once, so it is used only where the user asked for that."""
    why = "a CUDA graph cannot restore the generator at will"
    ops = (
        replace(op, once=why) if op.random and op.tag != "recompute" else op for op in problem.ops
    )
    return replace(problem, ops=tuple(ops))


def _devices(joint: GraphModule) -> Devices:
    """The accelerators that hold the graph's tensors, or else the CPU."""
    values = (node.meta.get("val") for node in joint.graph.nodes)
    found = {value.device for value in values if isinstance(value, torch.Tensor)}
    accelerators = {device for device in found if device.type not in ("cpu", "meta")}
    return frozenset(accelerators or [torch.device("cpu")])


def _in_blocks(problem: Problem, allocator: Allocator) -> Problem:
    block = allocator.block
    return replace(
        problem,
        storages=tuple(replace(each, bytes=block(int(each.bytes))) for each in problem.storages),
        ops=tuple(replace(op, workspace=block(int(op.workspace))) for op in problem.ops),
        epilogue=block(int(problem.epilogue)),
    )
