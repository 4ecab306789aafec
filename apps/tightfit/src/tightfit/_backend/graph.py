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
from tightfit._backend.checkpointing import from_checkpoints, in_checkpoints
from tightfit._backend.collector import no_full_collections
from tightfit._backend.data_writes import watching
from tightfit._backend.features import guarding_features
from tightfit._backend.plans import Compiled, Plans
from tightfit._backend.stages import HANDOVERS, Stages
from tightfit._backend.unused import skipping_unused
from tightfit._planning.planner import Planned, Planner, as_traced
from tightfit._planning.resizing import Planners
from tightfit._progress import PLANNING
from tightfit._torch.trace import Trace
from tightfit_graph import (
    Collectives,
    SavedByEager,
    adopt_kernels,
    keep_unread_calls,
    note_checkpointed,
    note_held_by_caller,
    note_rereadable,
    saved_by_eager,
)
from tightfit_remat import BudgetError
from tightfit_step import PlannedGraph, gated, sharded_inputs

_Call = Callable[..., Any]


@dataclass(frozen=True)
class _Inputs:
    """What a call's real inputs tell, and the joint graph no longer does."""

    sizes: dict[str, int]
    sharded: dict[int, int]
    gradients: int
    takers: dict[int, tuple[int, bool]]
    hook_room: int


@dataclass(frozen=True)
class _Partitioned:
    graph: PlannedGraph
    static: frozenset[int]
    collectives: Collectives
    ranges: Mapping[int, range] | None = None
    """None if Dynamo's guards choose among the plans."""
    may_skip: bool = False
    """Whether its backward takes None for an output that did not reach the loss."""
    segments: Sequence[Any] = ()
    """What each segment of its backward hands over, if that has cuts."""
    saved: SavedByEager | None = None
    """None if it needs no gradient, or if an engine replaces its weights as it likes."""


class Graph:
    """`trace_again` runs a graph of Dynamo's through the same backend.

    `kept` are the positions of the outputs that seldom get a gradient, and `held` the bytes that
    the caller makes beside each call's results.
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
        self._is_whole, self._may_probe = stages.tracker.is_whole(graph), stages.may_probe(graph)
        self._parameters = frozenset(
            i for i, x in enumerate(inputs) if isinstance(x, torch.nn.Parameter)
        )
        self._checkpointed = in_checkpoints(inputs)
        self._symbols = _torch.symbol_positions(inputs)
        _torch.drop_spare_results(graph)
        keep_unread_calls(graph)
        self._written = _torch.written_through_data(graph)
        self._guarded, self._trace = guarding_features(graph), Trace(self._symbols)
        self._planners: Planners | None = None

    def compile(self, inputs: Sequence[Any]) -> _Call:
        decompositions = dict(self._stages.compiler.decompositions())
        through = partial(self._trace.compile, self._graph, inputs, decompositions)
        run, found = self._compile(through, self._read(inputs))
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
            run, found = self._compile(self._trace.compile_again, self._read(inputs))
        assert found is not None
        return Compiled(run, found.graph, found.ranges or {})

    def _compile(self, through: _Call, read: _Inputs) -> tuple[_Call, _Partitioned | None]:
        stages, found = self._stages, list[_Partitioned]()

        def partition(joint: GraphModule, joint_inputs: Any, **given: Any) -> Any:
            outputs = given["num_fwd_outputs"]
            static = frozenset(given.get("static_lifetime_input_indices") or ())
            if joint_inputs:
                planned = self._partition(joint, outputs, static, read)
                found.append(self._record(planned, read, static))
            else:  # The body of an `invoke_subgraph`, which is one op of the step.
                note_rereadable(joint)
                probed = stages.may_probe(joint)
                planner = stages.planner(
                    stages.compiler.prepare(joint), outputs, static, probed=probed
                )
                planned = planner.partition(None)
            return planned.forward, planned.backward

        def compile_inference(graph: GraphModule, inputs: Sequence[Any]) -> Any:
            """A frozen part of a training step takes memory too, though no plan can lower it."""
            adopt_kernels(graph.graph)
            if stages.tracker.running and stages.spec.remat.limit and not self._is_whole:
                planned = as_traced(stages.spec, graph, self._may_probe)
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
                partition_fn=partition,
                fw_compiler=partial(compile_side, "forward"),
                bw_compiler=partial(
                    skipping_unused, compile_graph=compile_backward, seldom=self._kept
                ),
                inference_compiler=compile_inference,
            )
        return (self._counted(run, found[0]), found[0]) if found else (run, None)

    def _read(self, inputs: Sequence[Any]) -> _Inputs:
        tracker, sharded = self._stages.tracker, sharded_inputs(inputs)
        tracker.note(inputs, self._is_whole)
        takers, hook_room = ({}, 0) if sharded else tracker.takers(inputs, self._is_whole)
        return _Inputs(
            sizes={name: _torch.size_now(inputs[i]) for name, i in self._symbols.items()},
            sharded=sharded,
            takers=takers,
            hook_room=hook_room,
            gradients=sum(
                sharded.get(i, _torch.local_bytes(x))
                for i, x in enumerate(inputs)
                if isinstance(x, torch.Tensor) and x.requires_grad and x.is_leaf
            ),
        )

    def _partition(
        self, joint: GraphModule, outputs: int, static: frozenset[int], read: _Inputs
    ) -> Planned:
        stages = self._stages
        if self._planners is None:
            note_rereadable(joint, parameters=self._parameters, checkpointed=self._checkpointed)
            note_checkpointed(from_checkpoints(joint.graph))
            emptied = _torch.primal_positions(joint, read.sharded)
            settings = {"probed": self._may_probe, "sharded": emptied}
            make = lambda graph: stages.planner(graph, outputs, static, **settings)  # noqa: E731
            note_held_by_caller(joint := stages.compiler.prepare(joint), self._held)
            self._planners = Planners(joint, make)
        try:
            with stages.progress.waiting(PLANNING):
                return self._planners.plan(read.sizes, partial(self._plan, read))
        except BudgetError as error:
            if planner := self._planners.latest:
                refuse(planner.collectives, error)
            raise stages.ledger.job.restated(error) from None

    def _plan(self, read: _Inputs, planner: Planner) -> Planned:
        stages, ledger = self._stages, self._stages.ledger
        planner.start(read.takers, stages.overhead)
        stages.owes_warning &= not (read.sharded or planner.collectives.group)
        if stages.spec.remat.limit is None:
            return planner.partition(None)
        if (running := stages.tracker.running) and running.largest:
            alone = partial(ledger.aim, is_whole=True)
            stages.has_tried_largest |= planner.try_largest(running.largest, alone)
        aiming = partial(ledger.aim, is_whole=self._is_whole)
        return planner.partition(aiming, partial(ledger.ceiling, self._is_whole), read.sizes)

    def _record(self, planned: Planned, read: _Inputs, static: frozenset[int]) -> _Partitioned:
        stages, report = self._stages, planned.explain()
        stages.overhead = planned.overhead
        segments = planned.backward.graph.output_node().meta.get(HANDOVERS, ())
        dropped = [i for i, (_, stays) in read.takers.items() if planned.dropped and not stays]
        ranges = {self._symbols.get(name, -1): each for name, each in planned.ranges.items()}
        graph = PlannedGraph(
            planned.key,
            planned.plan,
            is_whole=self._is_whole,
            gradients=max(read.gradients - planned.dropped, 0),
            terms=stages.ledger.terms_of(planned.plan, planned.overhead, self._is_whole),
            tops={i: each[-1] for i, each in ranges.items() if i >= 0},
            dropped=tuple(dropped),
            hook_room=read.hook_room if segments else None,
            overhead=planned.overhead,
            waste=planned.waste,
            left=planned.plan.peak if stages.runtime.holds_memory else report.timeline[-1],
            is_on_cpu=report.device == "cpu",
        )
        stages.reports[graph] = report
        may_skip = bool(_torch.optional_tangents(planned.backward))
        found = _Partitioned(graph, static, planned.collectives, ranges, may_skip, segments)
        if not read.sharded:
            found = replace(found, saved=saved_by_eager(planned.forward, planned.backward))
        if self._trace.can_repeat and -1 not in ranges:
            return found
        planned.guard()
        self._planners = None
        return replace(found, ranges=None)

    def _counted(self, run: _Call, found: _Partitioned) -> _Call:
        stages = self._stages

        def on_node(node: Any) -> None:
            if found.may_skip:
                node.set_materialize_grads(False)
            if stages.owes_warning:
                node.register_prehook(stages.check_something_is_sharded)

        run = gated(run, found.segments) if found.segments else run
        return stages.tracker.counted(
            self._guarded(watching(run, found.saved, self._written) if found.saved else run),
            found.graph,
            static=found.static,
            on_refusal=partial(refuse, found.collectives),
            on_node=on_node if found.may_skip or stages.owes_warning else None,
        )
