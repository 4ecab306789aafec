"""One partition call: joint graph -> Problem -> checked plan -> forward and backward graphs."""

import time
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from torch.fx import GraphModule

import tightfit_remat as remat
from tightfit._buckets import Bucket
from tightfit._free_memory import auto_budget
from tightfit._plan_cache import PlanCache
from tightfit._runtime import Runtime
from tightfit._spec import PipelineSpec
from tightfit._stages import build_policy
from tightfit_graph import Probe, Problem, Schedule, emit, extract
from tightfit_regional import Compiler


@dataclass(frozen=True)
class Aim:
    """The arguments of `tightfit_remat.plan` that say how much memory a graph may use."""

    budget: int | Literal["min"] | None = None
    fraction: float | None = None
    most_held: int | None = None


@dataclass(frozen=True)
class Planned:
    forward: GraphModule
    backward: GraphModule
    key: Hashable
    plan: remat.Plan
    sizes: Mapping[str, int]
    unbounded: tuple[str, ...]
    seconds: float


class Planner:
    def __init__(
        self,
        spec: PipelineSpec,
        compiler: Compiler,
        cached: bool = True,
        runtime: Runtime | None = None,
    ) -> None:
        self._cached, self._runtime = cached, runtime
        self._spec, self._compiler, self._policy = spec, compiler, build_policy(spec)

    def partition(
        self,
        joint: GraphModule,
        num_fwd_outputs: int,
        static_inputs: Collection[int],
        aim: Callable[[Hashable, str], Aim] | None,
    ) -> Planned:
        """`aim` gets the graph's key and device, and is None if there is no budget."""
        start = time.perf_counter()
        split: dict[str, Any] = {"num_fwd_outputs": num_fwd_outputs, "static_inputs": static_inputs}
        symbolic = extract(joint, **split, fusion=self._compiler.fusion)
        graph_safe = symbolic.device == "cuda" and self._spec.runtime.kind == "graph_tree"
        bucket = Bucket(joint, symbolic, budgeted=aim is not None)
        limit = auto_budget(symbolic.device, reserve=0) // 2
        cache = PlanCache(joint, self._spec if self._cached else None)

        def key(sizes: Mapping[str, int]) -> Hashable:
            return hash((symbolic.storages, symbolic.ops, *sizes.items()))

        def graphs(schedule: Schedule) -> tuple[GraphModule, GraphModule]:
            return emit(joint, symbolic, schedule, **split, graph_safe_rng=graph_safe)

        def plan_at(sizes: Mapping[str, int]) -> remat.Plan:
            with Probe(sizes, limit=limit, timed=self._spec.remat.cost == "profile") as probe:

                def timeline(schedule: Schedule) -> list[int] | None:
                    held = self._compiler.timeline(
                        *graphs(schedule),
                        num_fwd_outputs=num_fwd_outputs,
                        sizes=sizes,
                        workspace=probe.workspace,
                    )
                    return None if held is None else [size for _, size in held]

                problem = probe.refine(joint, symbolic)
                if graph_safe:
                    problem = _drawing_at_most_twice(problem)

                def plan_for(aimed: Aim) -> remat.Plan:
                    wanted = vars(aimed)
                    return cache.get(
                        problem,
                        wanted,
                        lambda: remat.plan(
                            problem, policy=self._policy, timeline=timeline, **wanted
                        ),
                    )

                if runtime := self._runtime:
                    runtime.meet(joint, problem.at(sizes), static_inputs)
                aimed = aim(key(sizes), problem.device) if aim else Aim()
                if runtime and runtime.holds_memory and aimed.fraction is not None:
                    unbudgeted = runtime.gross(plan_for(Aim()).peak)
                    aimed = Aim(runtime.allowance(int(aimed.fraction * unbudgeted)))
                return plan_for(aimed)

        *larger, traced = bucket.candidates()
        for sizes in larger:
            try:
                plan = plan_at(sizes)
                break
            except remat.BudgetError:
                continue
        else:
            sizes = traced
            try:
                plan = plan_at(sizes)
            except remat.BudgetError as error:
                raise (self._runtime.restated(error) if self._runtime else error) from None
        bucket.guard(sizes, recomputes=plan.cost > plan.options[0].cost)
        forward, backward = graphs(plan.schedule)
        seconds = time.perf_counter() - start
        return Planned(forward, backward, key(sizes), plan, sizes, bucket.unbounded, seconds)


def _drawing_at_most_twice(problem: Problem) -> Problem:
    """The graph-safe form replays a draw once, so it is used only where the user asked for that."""
    why = "a CUDA graph cannot restore the generator at will"
    ops = (
        replace(op, once=why) if op.random and op.tag != "recompute" else op for op in problem.ops
    )
    return replace(problem, ops=tuple(ops))
