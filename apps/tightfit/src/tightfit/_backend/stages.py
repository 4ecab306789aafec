"""What all the graphs of one backend share: the compiler, the runtime and the ledger."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.fx import GraphModule

from tightfit import _torch
from tightfit._backend.agreement import warn_of_nothing_sharded
from tightfit._planning.planner import Planner
from tightfit._progress import COMPILING, Progress
from tightfit._spec.model import PipelineSpec
from tightfit._stages.dumping import DumpingCompiler
from tightfit._stages.runtime import Runtime
from tightfit_regional import in_segments
from tightfit_report import GraphReport
from tightfit_step import Ledger, Overhead, PlannedGraph, Tracker, deferred

Build = Callable[[GraphModule, Sequence[Any], Any], Any]
"""From a graph, its inputs and its role to a callable that takes one list."""

HANDOVERS = "tightfit_handovers"
"""Where `emit` describes a backward's segments, in the metadata of its output."""


class Stages:
    """The arguments are those of `Backend`."""

    def __init__(
        self,
        spec: PipelineSpec,
        build: Build | None,
        may_probe: Callable[[GraphModule], bool],
        planner: Callable[..., Planner],
    ) -> None:
        self.spec, self.may_probe, self._stand_in = spec, may_probe, build
        self.compiler, self.runtime = DumpingCompiler(spec), Runtime(spec)
        self.planner = partial(planner, spec, self.compiler, self.runtime)
        holds = self.runtime.holds_memory
        arena = self.runtime.arena_bytes if holds else None
        self.ledger = Ledger(spec.remat.limit, spec.remat.reserve, arena)
        self.tracker = Tracker(self.ledger, self.runtime.begin_step if holds else None)
        self.reports = WeakKeyDictionary[PlannedGraph, GraphReport]()
        self.progress = Progress(lambda: self.compiler.status)
        self.overhead = Overhead()
        """The runtime's, for the graphs so far."""
        self.has_tried_largest = False
        self.owes_warning = spec.remat.regather == "always"
        """Until something sharded has been seen, or the user has been told that nothing is."""

    def check_something_is_sharded(self, _: object) -> None:
        """In the first backward, when all the graphs of a step have been seen."""
        if self.owes_warning:
            self.owes_warning = False
            warn_of_nothing_sharded()

    def warm_up(self) -> None:
        if not self._stand_in:
            self.compiler.warm_up()

    def build(self, graph: GraphModule, inputs: Sequence[Any], role: Any) -> Any:
        if self._stand_in:
            return self._stand_in(graph, inputs, role)
        with self.progress.waiting(f"{COMPILING} the {role} graph"):
            compiled = self._compiled(graph, inputs, role)
            self.compiler.finish()
        return compiled

    def _compiled(self, graph: GraphModule, inputs: Sequence[Any], role: Any) -> Any:
        _torch.donate_nothing()
        self.compiler.compile_loops(graph)
        values = (node.meta.get("val") for node in graph.graph.nodes)
        is_complex = any(isinstance(x, torch.Tensor) and x.is_complex() for x in values)
        compile_graph = partial(self.compiler.compile, role=role)

        def wrap(compiled: Any, part: GraphModule) -> Any:
            run = self.runtime.wrap(compiled, part, role)
            return _torch.with_lazy_bits(run) if is_complex else run

        output = graph.graph.output_node()
        if HANDOVERS not in output.meta:
            return wrap(compile_graph(graph, inputs), graph)
        results = len(_torch.tree_leaves(output.args))
        return _torch.as_boxed(deferred(in_segments(graph, inputs, compile_graph, wrap), results))
