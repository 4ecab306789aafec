"""Plans a graph that is a whole step, or one of several that Dynamo has broken a step into."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch.fx import GraphModule

from tightfit import _torch
from tightfit._backend.agreement import refuse
from tightfit._backend.collector import no_full_collections
from tightfit._backend.inference import Inference
from tightfit._backend.plans import Compiled, Plans
from tightfit._backend.stages import HANDOVERS, Stages
from tightfit._backend.traced import Traced
from tightfit._progress import PLANNING
from tightfit_graph import Collectives, saved_by_eager
from tightfit_partition import (
    Analysis,
    Planned,
    Replanner,
    Request,
    analyse,
    check_largest,
    partition,
)
from tightfit_remat import BudgetError
from tightfit_step import GraphInputs, PlannedGraph

_Call = Callable[..., Any]


@dataclass(frozen=True)
class _Partitioned:
    """What running a graph needs to know of its plan."""

    graph: PlannedGraph
    static: frozenset[int]
    collectives: Collectives
    wrap: Callable[[_Call], _Call]
    ranges: Mapping[int, range] | None = None
    """The sizes that the plan serves, by position. None if Dynamo's guards choose the plan."""
    may_skip: bool = False
    """True if its backward takes None for an output that did not reach the loss."""


class Graph:
    """A traced graph with its plans. `trace_again` runs it through Dynamo and the backend anew."""

    def __init__(self, stages: Stages, traced: Traced, is_whole: bool, trace_again: _Call) -> None:
        self._stages, self._traced, self._trace_again = stages, traced, trace_again
        self._is_whole = is_whole
        self._is_in_step = stages.tracker.running is not None
        """False under a bare backend, which does not plan graphs without a backward."""
        self._replanner: Replanner | None = None
        self._early_for_largest: Mapping[int, tuple[int, bool]] = {}
        self._inference = Inference(stages, traced.settings, is_whole)

    def compile(self, inputs: Sequence[Any]) -> _Call:
        run, found = self._compile(inputs)
        if found is None:
            return run
        if found.ranges is None:
            is_current = partial(self._stages.tracker.is_current, found.graph)
            _torch.recompile_unless(is_current, "tightfit has a new plan")
            return run
        first, trace = Compiled(run, found.graph, found.ranges), self._traced.trace
        plans = Plans(first, self._stages.tracker, trace, self._plan_again, self._trace_again)
        weak = weakref.ref(plans)  # Or they and the guard are a cycle that the collector misses.
        is_usable = lambda: not getattr(weak(), "is_spent", True)  # noqa: E731
        _torch.recompile_unless(is_usable, "the earlier trace cannot be planned again")
        return plans

    def _plan_again(self, inputs: Sequence[Any], cause: str) -> Compiled:
        with self._stages.progress.waiting(PLANNING, lambda: cause), no_full_collections():
            run, found = self._compile(inputs)
        assert found is not None
        return Compiled(run, found.graph, found.ranges or {})

    def _compile(self, inputs: Sequence[Any]) -> tuple[_Call, _Partitioned | None]:
        stages, traced, found = self._stages, self._traced, list[_Partitioned]()
        read, sizes = stages.tracker.note(inputs, self._is_whole), traced.sizes(inputs)
        if stages.tracker.running and stages.tracker.running.largest:
            with stages.tracker.for_largest():
                self._early_for_largest = stages.tracker.note(
                    inputs, self._is_whole
                ).early_gradients

        def plan(joint: GraphModule, outputs: int, static: frozenset[int]) -> Planned:
            planned = self._partition(joint, outputs, static, read, sizes)
            found.append(self._record(planned, read, static))
            return planned

        def build_inference(graph: GraphModule, inputs: Sequence[Any]) -> Any:
            if not (self._is_in_step and stages.spec.remat.limit):
                return stages.build(graph, inputs, "inference")
            run, planned = self._inference.compile(graph, inputs, sizes)
            found.append(self._record_inference(planned))
            return run

        run = traced.compile(inputs, plan, build_inference)
        return (self._counted(run, found[0]), found[0]) if found else (run, None)

    def _partition(
        self,
        joint: GraphModule,
        outputs: int,
        static: frozenset[int],
        read: GraphInputs,
        sizes: Mapping[str, int],
    ) -> Planned:
        stages, settings = self._stages, self._traced.settings
        if self._replanner is None:
            emptied = _torch.primal_positions(joint, read.sharded)
            make = lambda graph: analyse(graph, settings, outputs, static, emptied)  # noqa: E731
            self._replanner = Replanner(self._traced.prepared(joint), make)
        try:
            with stages.progress.waiting(PLANNING):
                return self._replanner.plan(sizes, partial(self._plan, read, sizes))
        except BudgetError as error:
            if analysis := self._replanner.latest:
                refuse(analysis.collectives, error)
            raise stages.tracker.restated(error) from None

    def _plan(self, read: GraphInputs, sizes: Mapping[str, int], analysis: Analysis) -> Planned:
        stages, tracker = self._stages, self._stages.tracker
        stages.owes_warning &= not (read.sharded or analysis.collectives.group)
        request = Request(early_gradients=read.early_gradients, overhead=stages.overhead)
        if stages.spec.remat.limit is None:
            return partition(analysis, request)
        if tracker.running and (largest := tracker.running.largest):
            aiming = partial(tracker.aim, is_whole=True)
            alone = replace(request, aiming=aiming, early_gradients=self._early_for_largest)
            with tracker.for_largest():
                try:
                    stages.has_tried_largest |= check_largest(analysis, alone, largest, causes=())
                except BudgetError as error:
                    tracker.refuse_largest(error)
        aiming = partial(tracker.aim, is_whole=self._is_whole)
        ceiling = partial(tracker.ceiling, self._is_whole)
        request = replace(request, aiming=aiming, ceiling=ceiling, sizes=sizes)
        return stages.stand_ins.partition(analysis, replace(request, libraries=stages.libraries))

    def _record(self, planned: Planned, read: GraphInputs, static: frozenset[int]) -> _Partitioned:
        stages, traced, report = self._stages, self._traced, planned.explain()
        stages.overhead = planned.overhead
        segments = planned.backward.graph.output_node().meta.get(HANDOVERS, ())
        early = read.early_gradients if planned.dropped else {}
        ranges, can_plan_again = self._ranges(planned)
        graph = PlannedGraph(
            planned.key,
            planned.plan,
            is_whole=self._is_whole,
            gradients=max(read.gradients - planned.dropped, 0),
            tops={i: each[-1] for i, each in ranges.items() if i >= 0},
            dropped=tuple(i for i, (_, stays) in early.items() if not stays),
            hook_room=read.hook_room if segments else None,
            overhead=planned.overhead,
            waste=planned.waste,
            left=planned.plan.peak if stages.runtime.holds_memory else report.timeline[-1],
            is_on_cpu=report.device == "cpu",
            is_tied=not can_plan_again,
        )
        stages.reports[graph := stages.tracker.register(graph)] = report
        may_skip = bool(_torch.optional_tangents(planned.backward))
        saved = None if read.sharded else saved_by_eager(planned.forward, planned.backward)
        wrap = partial(traced.wrapped, segments=segments, saved=saved)
        found = _Partitioned(graph, static, planned.collectives, wrap, ranges, may_skip)
        if can_plan_again:
            return found
        planned.guard()
        self._replanner = None
        return replace(found, ranges=None)

    def _record_inference(self, planned: Planned) -> _Partitioned:
        traced, (ranges, can_plan_again) = self._traced, self._ranges(planned)
        graph = PlannedGraph(
            planned.key,
            planned.plan,
            is_whole=self._is_whole,
            needs_gradient=False,
            overhead=planned.overhead,
        )
        graph = self._stages.tracker.register(graph)
        if not can_plan_again:
            planned.guard()
        served = ranges if can_plan_again else None
        return _Partitioned(graph, traced.parameters, planned.collectives, traced.guarded, served)

    def _ranges(self, planned: Planned) -> tuple[dict[int, range], bool]:
        """Returns the sizes that a plan serves by position, and if others need no new trace."""
        traced = self._traced
        ranges = {traced.symbols.get(name, -1): each for name, each in planned.ranges.items()}
        return ranges, traced.trace.can_repeat and -1 not in ranges

    def _counted(self, run: _Call, found: _Partitioned) -> _Call:
        stages = self._stages

        def on_node(node: Any) -> None:
            if found.may_skip:
                node.set_materialize_grads(False)
            if stages.owes_warning:
                node.register_prehook(stages.check_something_is_sharded)

        return stages.tracker.counted(
            found.wrap(run),
            found.graph,
            static=found.static,
            on_refusal=partial(refuse, found.collectives),
            on_node=on_node if found.may_skip or stages.owes_warning else None,
        )
