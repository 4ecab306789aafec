"""One partition call: joint graph -> Problem -> checked plan -> forward and backward graphs."""

import copy
import time
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from torch.fx import GraphModule

import tightfit_remat as remat
from tightfit._buckets import Bucket
from tightfit._free_memory import auto_budget
from tightfit._plan_cache import PlanCache
from tightfit._runtime import Runtime
from tightfit._spec import PipelineSpec
from tightfit._stages import build_policy
from tightfit_graph import Probe, Problem, Schedule, emit, extract
from tightfit_regional import Compiler, compiler

Sizes = Mapping[str, int]


@dataclass(frozen=True)
class Aim:
    """The arguments of `tightfit_remat.plan` that say how much memory a graph may use."""

    budget: int | Literal["min"] | None = None
    fraction: float | None = None
    most_held: int | None = None


Aiming = Callable[[Hashable, str], Aim]
"""From a graph's key and its device to its aim."""


@dataclass(frozen=True)
class Planned:
    forward: GraphModule
    backward: GraphModule
    key: Hashable
    plan: remat.Plan
    sizes: Sizes
    unbounded: tuple[str, ...]
    seconds: float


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
    ) -> None:
        self._start = time.perf_counter()
        self._spec, self._compiler, self._runtime = spec, compiler, runtime
        self._joint, self._outputs, self._static = joint, num_fwd_outputs, static_inputs
        self._problem = extract(
            joint,
            num_fwd_outputs=num_fwd_outputs,
            static_inputs=static_inputs,
            fusion=compiler.fusion,
        )
        self._graph_safe = self._problem.device == "cuda" and runtime.holds_memory
        self._cache = PlanCache(joint, spec if cached else None)

    def partition(self, aiming: Aiming | None) -> Planned:
        """`aiming` is None if there is no budget."""
        bucket = Bucket(self._joint, self._problem, budgeted=aiming is not None)
        *larger, traced = bucket.candidates()
        for sizes in larger:
            try:
                plan = self._plan(sizes, aiming)
                break
            except remat.BudgetError:
                continue
        else:
            sizes, plan = traced, self._plan(traced, aiming)
        bucket.guard(sizes, recomputes=plan.cost > plan.options[0].cost)
        forward, backward = self._graphs(plan.schedule)
        seconds = time.perf_counter() - self._start
        return Planned(forward, backward, self._key(sizes), plan, sizes, bucket.unbounded, seconds)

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

    def _graphs(self, schedule: Schedule) -> tuple[GraphModule, GraphModule]:
        return emit(
            self._joint,
            self._problem,
            schedule,
            num_fwd_outputs=self._outputs,
            static_inputs=self._static,
            graph_safe_rng=self._graph_safe,
        )

    def _plan(self, sizes: Sizes, aiming: Aiming | None) -> remat.Plan:
        device, runtime = self._problem.device, self._runtime
        limit = auto_budget(device, reserve=0) // 2
        with Probe(sizes, limit=limit, timed=self._spec.remat.cost == "profile") as probe:
            problem = probe.refine(self._joint, self._problem)
            if self._graph_safe:
                problem = _drawing_at_most_twice(problem)
            runtime.meet(self._joint, problem, self._static)
            aim = aiming(self._key(sizes), device) if aiming else Aim()
            if runtime.holds_memory and aim.fraction is not None:
                unbudgeted = runtime.gross(self._solve(problem, Aim(), sizes, probe).peak)
                aim = Aim(runtime.allowance(int(aim.fraction * unbudgeted)))
            try:
                return self._solve(problem, aim, sizes, probe)
            except remat.BudgetError as error:
                raise runtime.restated(error) from None

    def _solve(self, problem: Problem, aim: Aim, sizes: Sizes, probe: Probe) -> remat.Plan:
        def timeline(schedule: Schedule) -> list[int] | None:
            held = self._compiler.timeline(
                *self._graphs(schedule),
                num_fwd_outputs=self._outputs,
                sizes=sizes,
                workspace=probe.workspace,
            )
            return None if held is None else [size for _, size in held]

        policy, wanted = build_policy(self._spec), vars(aim)
        asked = timeline if self._compiler.has_timeline else None
        return self._cache.get(
            problem, wanted, lambda: remat.plan(problem, policy=policy, timeline=asked, **wanted)
        )


def as_traced(spec: PipelineSpec, graph: GraphModule) -> Planned:
    """The memory of a graph that needs no gradient, run op by op. Fusion mostly lowers it."""

    def policy(problem: Problem) -> Schedule:
        return Schedule(tuple(range(len(problem.ops))), problem.boundary)

    spec = spec.model_copy(update={"remat": spec.remat.model_copy(update={"policy": policy})})
    graph = GraphModule(graph, copy.deepcopy(graph.graph))
    outputs = len(graph.graph.output_node().args[0])  # type: ignore[arg-type]
    planner = Planner(spec, compiler("eager"), Runtime(PipelineSpec()), graph, outputs, ())
    return planner.partition(lambda key, device: Aim())


def _drawing_at_most_twice(problem: Problem) -> Problem:
    """The graph-safe form replays a draw once, so it is used only where the user asked for that."""
    why = "a CUDA graph cannot restore the generator at will"
    ops = (
        replace(op, once=why) if op.random and op.tag != "recompute" else op for op in problem.ops
    )
    return replace(problem, ops=tuple(ops))
