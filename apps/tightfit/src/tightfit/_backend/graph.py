"""Takes one of Dynamo's graphs through AOTAutograd, the planner and the compiler."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule

from tightfit import _torch
from tightfit._backend.agreement import agreeing, refuse
from tightfit._backend.collector import no_full_collections
from tightfit._backend.plans import Compiled, Plans
from tightfit._backend.stages import HANDOVERS, Stages
from tightfit._backend.unused import skipping_unused
from tightfit._progress import PLANNING
from tightfit._torch.trace import Trace
from tightfit_adapters import from_checkpoints, guarding_features, in_checkpoints
from tightfit_graph import (
    Collectives,
    SavedByEager,
    adopt_kernels,
    drop_spare_results,
    keep_unread_calls,
    note_checkpointed,
    note_held_by_caller,
    note_rereadable,
    saved_by_eager,
    written_through_data,
)
from tightfit_partition import (
    Analysis,
    Planned,
    Replanner,
    Request,
    Settings,
    analyse,
    check_largest,
    partition,
    plan_as_traced,
)
from tightfit_remat import BudgetError
from tightfit_step import GraphInputs, PlannedGraph, checking_data_writes, gated

_Call = Callable[..., Any]


@dataclass(frozen=True)
class _Partitioned:
    """What running a graph needs to know of its plan."""

    graph: PlannedGraph
    static: frozenset[int]
    collectives: Collectives
    ranges: Mapping[int, range] | None = None
    """The sizes that the plan serves, by position. None if Dynamo's guards choose the plan."""
    may_skip: bool = False
    """True if its backward takes None for an output that did not reach the loss."""
    segments: Sequence[Any] = ()
    """What each segment of its backward hands over, if that has cuts."""
    saved: SavedByEager | None = None
    """None if it needs no gradient, or if an engine replaces its weights as it likes."""


class Graph:
    """One of Dynamo's graphs, which may be planned and compiled several times.

    `trace_again` runs a graph through Dynamo and the same backend once more. `kept` are the
    positions of the outputs that seldom get a gradient, and `held` the bytes that the caller makes
    beside each call's results.
    """

    def __init__(
        self,
        stages: Stages,
        graph: GraphModule,
        inputs: Sequence[Any],
        trace_again: Callable[[GraphModule], _Call],
        kept: range,
        held: int,
    ) -> None:
        self._kept, self._held = kept, held
        self._stages, self._graph, self._trace_again = stages, graph, trace_again
        running = None if stages.tracker.has_calls else stages.tracker.running
        self._is_whole = running is not None and _torch.is_whole_call(graph, running.frame)
        self._settings = self._settings_for(graph)
        self._parameters = frozenset(
            i for i, x in enumerate(inputs) if isinstance(x, torch.nn.Parameter)
        )
        self._checkpointed = in_checkpoints(inputs)
        self._symbols = _torch.symbol_positions(inputs)
        drop_spare_results(graph)
        keep_unread_calls(graph)
        self._written = written_through_data(graph)
        self._guarded, self._trace = guarding_features(graph), Trace(self._symbols)
        self._replanner: Replanner | None = None

    def compile(self, inputs: Sequence[Any]) -> _Call:
        decompositions = dict(self._stages.compiler.decompositions())
        through = partial(self._trace.compile, self._graph, inputs, decompositions)
        run, found = self._compile(through, inputs)
        if found is None:
            return run
        if found.ranges is None:
            is_current = partial(self._stages.tracker.is_current, found.graph)
            _torch.recompile_unless(is_current, "tightfit has a new plan")
            return run
        first = Compiled(run, found.graph, found.ranges)
        again = lambda *given: self._trace_again(self._graph)(*given)  # noqa: E731
        plans = Plans(first, self._stages.tracker, self._trace, self._plan_again, again)
        weak = weakref.ref(plans)  # Or they and the guard are a cycle that the collector misses.
        is_usable = lambda: not getattr(weak(), "is_spent", True)  # noqa: E731
        _torch.recompile_unless(is_usable, "the earlier trace cannot be planned again")
        return plans

    def _plan_again(self, inputs: Sequence[Any], cause: str) -> Compiled:
        with self._stages.progress.waiting(PLANNING, lambda: cause), no_full_collections():
            run, found = self._compile(self._trace.compile_again, inputs)
        assert found is not None
        return Compiled(run, found.graph, found.ranges or {})

    def _compile(self, through: _Call, inputs: Sequence[Any]) -> tuple[_Call, _Partitioned | None]:
        stages, found = self._stages, list[_Partitioned]()
        read = stages.tracker.note(inputs, self._is_whole)
        sizes = {name: _torch.size_now(inputs[i]) for name, i in self._symbols.items()}

        def split(joint: GraphModule, joint_inputs: Any, **given: Any) -> Any:
            outputs = given["num_fwd_outputs"]
            static = frozenset(given.get("static_lifetime_input_indices") or ())
            if joint_inputs:
                planned = self._partition(joint, outputs, static, read, sizes)
                found.append(self._record(planned, read, static))
            else:  # The body of an `invoke_subgraph`, which is one op of the step.
                note_rereadable(joint)
                settings = self._settings_for(joint)
                analysis = analyse(stages.compiler.prepare(joint), settings, outputs, static)
                planned = partition(analysis, Request())
            return planned.forward, planned.backward

        def compile_inference(graph: GraphModule, inputs: Sequence[Any]) -> Any:
            """Compiles a graph with no backward. As a part of a training step, it is counted."""
            adopt_kernels(graph.graph)
            if stages.tracker.running and stages.spec.remat.limit and not self._is_whole:
                planned = plan_as_traced(graph, self._settings)
                planned.guard()
                counted = PlannedGraph(planned.key, planned.plan, needs_gradient=False)
                found.append(_Partitioned(counted, self._parameters, Collectives(graph)))
            return stages.build(graph, inputs, "inference")

        def compile_side(role: str, side: GraphModule, inputs: Sequence[Any]) -> Any:
            collectives = found[0].collectives if found else Collectives(self._graph)
            build = partial(stages.build, role=role)
            return agreeing(side, inputs, build, collectives, role == "backward")

        compile_backward = _torch.outside_autocast(partial(compile_side, "backward"))
        with stages.compiler.tracing(), _torch.like_eager():
            run = through(
                partition_fn=split,
                fw_compiler=partial(compile_side, "forward"),
                bw_compiler=partial(
                    skipping_unused, compile_graph=compile_backward, seldom=self._kept
                ),
                inference_compiler=compile_inference,
            )
        return (self._counted(run, found[0]), found[0]) if found else (run, None)

    def _settings_for(self, graph: GraphModule) -> Settings:
        return replace(self._stages.settings, may_probe=self._stages.stand_ins.may_probe(graph))

    def _partition(
        self,
        joint: GraphModule,
        outputs: int,
        static: frozenset[int],
        read: GraphInputs,
        sizes: Mapping[str, int],
    ) -> Planned:
        stages, settings = self._stages, self._settings
        if self._replanner is None:
            note_rereadable(joint, parameters=self._parameters, checkpointed=self._checkpointed)
            note_checkpointed(from_checkpoints(joint.graph))
            emptied = _torch.primal_positions(joint, read.sharded)
            note_held_by_caller(joint := stages.compiler.prepare(joint), self._held)
            make = lambda graph: analyse(graph, settings, outputs, static, emptied)  # noqa: E731
            self._replanner = Replanner(joint, make)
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
            alone = replace(request, aiming=partial(tracker.aim, is_whole=True))
            stages.has_tried_largest |= check_largest(analysis, alone, largest)
        aiming = partial(tracker.aim, is_whole=self._is_whole)
        ceiling = partial(tracker.ceiling, self._is_whole)
        request = replace(request, aiming=aiming, ceiling=ceiling, sizes=sizes)
        return stages.stand_ins.partition(analysis, request)

    def _record(self, planned: Planned, read: GraphInputs, static: frozenset[int]) -> _Partitioned:
        stages, report = self._stages, planned.explain()
        stages.overhead = planned.overhead
        segments = planned.backward.graph.output_node().meta.get(HANDOVERS, ())
        early = read.early_gradients if planned.dropped else {}
        ranges = {self._symbols.get(name, -1): each for name, each in planned.ranges.items()}
        can_plan_again = self._trace.can_repeat and -1 not in ranges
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
        found = _Partitioned(graph, static, planned.collectives, ranges, may_skip, segments)
        if not read.sharded:
            found = replace(found, saved=saved_by_eager(planned.forward, planned.backward))
        if can_plan_again:
            return found
        planned.guard()
        self._replanner = None
        return replace(found, ranges=None)

    def _counted(self, run: _Call, found: _Partitioned) -> _Call:
        stages = self._stages

        def on_node(node: Any) -> None:
            if found.may_skip:
                node.set_materialize_grads(False)
            if stages.owes_warning:
                node.register_prehook(stages.check_something_is_sharded)

        run = gated(run, found.segments) if found.segments else run
        run = checking_data_writes(run, found.saved, self._written) if found.saved else run
        return stages.tracker.counted(
            self._guarded(run),
            found.graph,
            static=found.static,
            on_refusal=partial(refuse, found.collectives),
            on_node=on_node if found.may_skip or stages.owes_warning else None,
        )
