"""The Dynamo backend: assembles the stages around AOTAutograd."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.fx import GraphModule

from tightfit import _torch
from tightfit._backend.agreement import agreeing, refuse, warn_of_nothing_sharded
from tightfit._backend.compilations import Compilations
from tightfit._backend.features import guarding_features
from tightfit._backend.shield import shield_outputs
from tightfit._backend.unused import skipping_unused
from tightfit._planning.planner import Planned, Planner, as_traced
from tightfit._spec.model import PipelineSpec
from tightfit._stages.dumping import DumpingCompiler
from tightfit._stages.runtime import Runtime
from tightfit_graph import Collectives, note_rereadable
from tightfit_regional import in_segments
from tightfit_remat import BudgetError
from tightfit_report import Footprint, GraphReport, Report
from tightfit_step import Ledger, Overhead, PlannedGraph, Tracker, deferred, gated, sharded_inputs

Build = Callable[[GraphModule, Sequence[Any], Any], Any]
"""From a graph, its inputs and its role to a callable that takes one list."""

_HANDOVERS = "tightfit_handovers"
"""Where `emit` describes a backward's segments, in the metadata of its output."""


@dataclass(frozen=True)
class _Traced:
    """What Dynamo's graph and its real inputs tell, and the joint graph no longer does."""

    is_whole: bool
    may_probe: bool
    parameters: frozenset[int]
    sharded: dict[int, int]
    gradients: int
    takers: dict[int, tuple[int, bool]]
    hook_room: int


@dataclass(frozen=True)
class _Partitioned:
    graph: PlannedGraph
    static: frozenset[int]
    collectives: Collectives
    may_skip: bool = False
    """Whether its backward takes None for an output that did not reach the loss."""
    segments: Sequence[Any] = ()
    """What each segment of its backward hands over, if that has cuts."""


class Backend:
    """One budget, shared by every graph that is compiled with this object.

    `build` stands in for the spec's compiler and runtime, though not in planning. `may_probe` says
    whether planning a graph may run ops on dummy tensors. `planner` stands in for `Planner`.
    """

    __name__ = "tightfit"

    def __init__(
        self,
        spec: PipelineSpec,
        *,
        build: Build | None = None,
        may_probe: Callable[[GraphModule], bool] = lambda _: True,
        planner: Callable[..., Planner] = Planner,
    ) -> None:
        self.spec = spec
        self._compiler, self._runtime = DumpingCompiler(spec), Runtime(spec)
        self._stand_in, self._may_probe, self._planner = build, may_probe, planner
        arena = self._runtime.arena_bytes if self._runtime.holds_memory else None
        self.ledger = Ledger(spec.remat.limit, spec.remat.reserve, arena)
        begin_step = self._runtime.begin_step if self._runtime.holds_memory else None
        self.tracker = Tracker(self.ledger, begin_step)
        self._reports = WeakKeyDictionary[PlannedGraph, GraphReport]()
        self.compilations = Compilations(spec.remat.limit is not None, self.tracker)
        self._overhead = Overhead()
        self._has_tried_largest = False
        self._owes_warning = spec.remat.regather == "always"
        """Until something sharded has been seen, or the user has been told that nothing is."""

    def __call__(self, graph: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        traced, found = self._read(graph, inputs), list[_Partitioned]()

        def partition(joint: GraphModule, joint_inputs: Any, **given: Any) -> Any:
            outputs = given["num_fwd_outputs"]
            static = frozenset(given.get("static_lifetime_input_indices") or ())
            # The body of an `invoke_subgraph` has no inputs here, and is one op of the step.
            planned = self._partition(joint, outputs, static, traced if joint_inputs else None)
            if joint_inputs:
                found.append(self._record(planned, traced, static))
            return planned.forward, planned.backward

        def compile_inference(graph: GraphModule, inputs: Sequence[Any]) -> Any:
            """A frozen part of a training step takes memory too, though no plan can lower it."""
            if self.tracker.running and self.spec.remat.limit and not traced.is_whole:
                planned = as_traced(self.spec, graph, traced.may_probe)
                counted = PlannedGraph(planned.key, planned.plan, needs_gradient=False)
                found.append(_Partitioned(counted, traced.parameters, Collectives(graph)))
            return self._build(graph, inputs, "inference")

        def compile_side(role: str, side: GraphModule, inputs: Sequence[Any]) -> Any:
            collectives = found[0].collectives if found else Collectives(graph)
            build = lambda graph, inputs: self._build(graph, inputs, role)  # noqa: E731
            return agreeing(side, inputs, build, collectives, role == "backward")

        self.compilations.count()
        shield_outputs(graph)
        guarded = guarding_features(graph)
        with self._compiler.tracing(), _torch.like_eager():
            compiled: Callable[..., Any] = _torch.aot_autograd(
                fw_compiler=partial(compile_side, "forward"),
                bw_compiler=partial(
                    skipping_unused, compile_graph=partial(compile_side, "backward")
                ),
                inference_compiler=compile_inference,
                partition_fn=partition,
                decompositions=dict(self._compiler.decompositions()),
                keep_inference_input_mutations=True,
            )(graph, inputs)
        if found and found[0].segments:
            compiled = gated(compiled, found[0].segments)
        return self._counted(guarded(compiled), found[0]) if found else compiled

    def report(self) -> Report:
        latest = self.ledger.latest
        calls = dict.fromkeys(latest.calls)
        return Report(
            budget=self.ledger.budget,
            predicted_peak=latest.peak - max((graph.waste for graph in calls), default=0),
            graphs=tuple(self._reports[graph] for graph in calls if graph.needs_gradient),
            uncompiled_bytes=latest.uncompiled,
            replays=self._runtime.replays,
            footprint=Footprint(**self.ledger.job.figures()),
            **self.ledger.job.beside.figures(),
        )

    def release(self) -> None:
        """Frees what the runtime holds. Dynamo keeps a backend for longer than its model lives."""
        self._runtime.release()

    def check_spec_was_used(self, declared_largest: bool) -> None:
        """After a training step, when all its graphs have been seen."""
        self._compiler.check_patterns()
        if declared_largest and not self._has_tried_largest:
            warnings.warn(
                "remat.max_sizes was not checked, because the model fixes those sizes while it is "
                "traced. Each larger batch is still planned or refused when it comes.",
                stacklevel=5,
            )

    def _read(self, graph: GraphModule, inputs: Sequence[Any]) -> _Traced:
        sharded, is_whole = sharded_inputs(inputs), self.tracker.is_whole(graph)
        self.tracker.note(inputs, is_whole)
        takers, hook_room = ({}, 0) if sharded else self.tracker.takers(inputs, is_whole)
        return _Traced(
            is_whole=is_whole,
            takers=takers,
            hook_room=hook_room,
            may_probe=self._may_probe(graph),
            parameters=frozenset(
                i for i, x in enumerate(inputs) if isinstance(x, torch.nn.Parameter)
            ),
            sharded=sharded,
            gradients=sum(
                sharded.get(i, _torch.local_bytes(x))
                for i, x in enumerate(inputs)
                if isinstance(x, torch.Tensor) and x.requires_grad and x.is_leaf
            ),
        )

    def _partition(
        self, joint: GraphModule, outputs: int, static: frozenset[int], traced: _Traced | None
    ) -> Planned:
        note_rereadable(joint, parameters=traced.parameters if traced else ())
        emptied = _torch.primal_positions(joint, traced.sharded) if traced else ()
        joint = self._compiler.prepare(joint)
        planner = self._planner(
            self.spec,
            self._compiler,
            self._runtime,
            joint,
            outputs,
            static,
            so_far=self._overhead,
            probed=traced.may_probe if traced else self._may_probe(joint),
            sharded=emptied,
            takers=traced.takers if traced else None,
        )
        self._owes_warning &= not (emptied or planner.collectives.group)
        if traced is None or self.spec.remat.limit is None:
            return planner.partition(None)
        try:
            if (running := self.tracker.running) and running.largest:
                alone = partial(self.ledger.aim, is_whole=True)
                self._has_tried_largest |= planner.try_largest(running.largest, alone)
            return planner.partition(partial(self.ledger.aim, is_whole=traced.is_whole))
        except BudgetError as error:
            refuse(planner.collectives, error)
            raise self.ledger.job.restated(error) from None

    def _record(self, planned: Planned, traced: _Traced, static: frozenset[int]) -> _Partitioned:
        self._overhead = planned.overhead
        report = planned.explain()
        segments = planned.backward.graph.output_node().meta.get(_HANDOVERS, ())
        dropped = [i for i, (_, stays) in traced.takers.items() if planned.dropped and not stays]
        graph = PlannedGraph(
            planned.key,
            planned.plan,
            is_whole=traced.is_whole,
            gradients=max(traced.gradients - planned.dropped, 0),
            terms=self.ledger.terms_of(planned.plan, planned.overhead, traced.is_whole),
            dropped=tuple(dropped),
            hook_room=traced.hook_room if segments else None,
            overhead=planned.overhead,
            waste=planned.waste,
            left=planned.plan.peak if self._runtime.holds_memory else report.timeline[-1],
            is_on_cpu=report.device == "cpu",
        )
        self._reports[graph] = report
        may_skip = bool(_torch.optional_tangents(planned.backward))
        return _Partitioned(graph, static, planned.collectives, may_skip, segments)

    def _build(self, graph: GraphModule, inputs: Sequence[Any], role: Any) -> Any:
        if self._stand_in:
            return self._stand_in(graph, inputs, role)
        _torch.donate_nothing()
        self._compiler.compile_loops(graph)
        values = (node.meta.get("val") for node in graph.graph.nodes)
        is_complex = any(isinstance(x, torch.Tensor) and x.is_complex() for x in values)
        compile_graph = partial(self._compiler.compile, role=role)

        def wrap(compiled: Any, part: GraphModule) -> Any:
            run = self._runtime.wrap(compiled, part, role)
            return _torch.with_lazy_bits(run) if is_complex else run

        output = graph.graph.output_node()
        if _HANDOVERS not in output.meta:
            return wrap(compile_graph(graph, inputs), graph)
        results = len(_torch.tree_leaves(output.args))
        return _torch.as_boxed(deferred(in_segments(graph, inputs, compile_graph, wrap), results))

    def _counted(self, compiled: Callable[..., Any], found: _Partitioned) -> Callable[..., Any]:
        graph = found.graph
        _torch.recompile_unless(partial(self.tracker.is_current, graph), "tightfit has a new plan")

        def on_node(node: Any) -> None:
            if found.may_skip:
                node.set_materialize_grads(False)
            if self._owes_warning:
                node.register_prehook(self._check_something_is_sharded)

        counted = self.tracker.counted(
            compiled,
            graph,
            static=found.static,
            on_refusal=partial(refuse, found.collectives),
            on_node=on_node if found.may_skip or self._owes_warning else None,
        )
        vars(counted)["backend"] = self  # It lives as long as Dynamo keeps this graph.
        return counted

    def _check_something_is_sharded(self, _: object) -> None:
        """In the first backward, when all the graphs of a step have been seen."""
        if self._owes_warning:
            self._owes_warning = False
            warn_of_nothing_sharded()
