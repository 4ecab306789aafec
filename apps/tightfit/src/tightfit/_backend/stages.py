"""What all the graphs of one backend share: the settings, compiler, runtime and tracker."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.fx import GraphModule

from tightfit import _torch
from tightfit._backend.agreement import warn_of_nothing_sharded
from tightfit._progress import COMPILING, Progress, Style
from tightfit._spec.model import PipelineSpec
from tightfit._stages.build import planning_settings
from tightfit._stages.dumping import DumpingCompiler
from tightfit._stages.runtime import Runtime
from tightfit_graph import Card
from tightfit_partition import Analysis, Planned, Request, partition
from tightfit_regional import in_segments
from tightfit_report import GraphReport
from tightfit_step import Overhead, PlannedGraph, Tracker, deferred

HANDOVERS = "tightfit_handovers"
"""Where `emit` describes a backward's segments, in the metadata of its output."""


@dataclass(frozen=True)
class StandIns:
    """What a dry run replaces in a backend."""

    build: Callable[[GraphModule, Sequence[Any], Any], Any] | None = None
    """Makes a boxed call of a graph, given its inputs and role, with no compiler or runtime."""
    may_probe: Callable[[GraphModule], bool] = lambda _: True
    """Tells whether planning a graph may run ops on dummy tensors."""
    partition: Callable[[Analysis, Request], Planned] = partition
    card: Card | None = None
    """A card to plan for that is not here."""
    may_move_weights: bool = True


class Stages:
    def __init__(self, spec: PipelineSpec, stand_ins: StandIns, style: Style) -> None:
        self.spec, self.stand_ins = spec, stand_ins
        self.compiler, self.runtime = DumpingCompiler(spec), Runtime(spec)
        arena = self.runtime if self.runtime.holds_memory else None
        settings = planning_settings(spec, self.compiler)
        self.settings = replace(settings, arena=arena, card=stand_ins.card)
        self.tracker = Tracker(spec.remat.limit, spec.remat.reserve, arena)
        self.reports = WeakKeyDictionary[PlannedGraph, GraphReport]()
        self.progress = Progress(lambda: self.compiler.status, style)
        self.overhead = Overhead()
        """The runtime's overhead for the graphs so far."""
        self.has_tried_largest = False
        self.libraries = 0
        """What CUDA's libraries have taken in this call, for a chain that then did not fit."""
        self.owes_warning = spec.remat.regather == "always"
        """True until something sharded has been seen, or the user has been told that nothing is."""

    def check_something_is_sharded(self, _: object) -> None:
        """Runs in the first backward, when all the graphs of a step have been seen."""
        if self.owes_warning:
            self.owes_warning = False
            warn_of_nothing_sharded()

    def warm_up(self) -> None:
        if not self.stand_ins.build:
            self.compiler.warm_up()

    def build(self, graph: GraphModule, inputs: Sequence[Any], role: Any) -> Any:
        """Returns a boxed call that runs the graph through the spec's compiler and runtime."""
        if self.stand_ins.build:
            return self.stand_ins.build(graph, inputs, role)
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
