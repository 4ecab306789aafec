"""The Dynamo backend."""

import warnings
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch.fx import GraphModule

from tightfit import _torch
from tightfit._backend.compilations import Compilations
from tightfit._backend.functions import break_at_sharing_functions
from tightfit._backend.graph import Graph
from tightfit._backend.outputs.marks import without_unread
from tightfit._backend.stages import Build, Stages
from tightfit._planning.planner import Planner
from tightfit._progress import DIFFERENTIATING
from tightfit._spec.model import PipelineSpec
from tightfit_graph import release_host
from tightfit_report import Footprint, Report, format_size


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
        self.spec, self._stages = spec, Stages(spec, build, may_probe, planner)
        self.ledger, self.tracker = self._stages.ledger, self._stages.tracker
        self.progress = self._stages.progress
        self.compilations = Compilations(spec.remat.limit is not None, self.tracker, self.progress)

    def __deepcopy__(self, _: object) -> "Backend":
        """Once it is imported, Lightning copies the arguments of every `torch.compile`."""
        return self

    def __call__(self, graph: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        self.compilations.count()
        self._stages.warm_up()
        _torch.guard_empty_hooks()

        def compile_graph(kept: range, held: int) -> Any:
            if break_at_sharing_functions(graph):
                return self._traced_again(graph, dynamic=None)
            made = Graph(self._stages, graph, inputs, self._traced_again, kept, held)
            return made.compile(inputs)

        with self.progress.waiting(DIFFERENTIATING):
            run = without_unread(graph, inputs, self.ledger, compile_graph)
        kept = run if isinstance(run, FunctionType) else lambda *given: run(*given)
        vars(kept)["backend"] = self  # It lives as long as Dynamo keeps this graph.
        return kept

    def _traced_again(self, graph: GraphModule, dynamic: bool | None = False) -> Any:
        compiled = torch.compile(graph, backend=self, dynamic=dynamic)
        return _torch.compiling_under(compiled, self.compilations.compiling)

    def report(self) -> Report:
        latest = self.ledger.latest
        calls = dict.fromkeys(latest.calls)
        return Report(
            budget=self.ledger.budget,
            predicted_peak=latest.peak - max((graph.waste for graph in calls), default=0),
            graphs=tuple(self._stages.reports[graph] for graph in calls if graph.needs_gradient),
            uncompiled_bytes=latest.uncompiled,
            replays=self._stages.runtime.replays,
            footprint=Footprint(**self.ledger.job.figures()),
            **self.ledger.job.beside.figures(),
        )

    def summary(self) -> str:
        report = self.report()
        again = sum(graph.recomputed_flops for graph in report.graphs)
        extra = again / max(sum(graph.flops for graph in report.graphs) - again, 1)
        budget = "no budget" if report.budget is None else f"budget {format_size(report.budget)}"
        peak = format_size(report.predicted_peak)
        parked = sum(graph.offload.parked_bytes for graph in report.graphs if graph.offload)
        away = f", {format_size(parked)} parked" if parked else ""
        return f"{budget}, predicted peak {peak}, {extra:.0%} extra compute{away}"

    def release(self) -> None:
        """Frees what the runtime holds. Dynamo keeps a backend for longer than its model lives."""
        self._stages.runtime.release()
        if self.spec.remat.offload == "auto":
            release_host()

    def check_spec_was_used(self, declared_largest: bool) -> None:
        """After a training step, when all its graphs have been seen."""
        self._stages.compiler.check_patterns()
        if declared_largest and not self._stages.has_tried_largest:
            warnings.warn(
                "remat.max_sizes was not checked, because the model fixes those sizes while it is "
                "traced. Each larger batch is still planned or refused when it comes.",
                stacklevel=5,
            )
