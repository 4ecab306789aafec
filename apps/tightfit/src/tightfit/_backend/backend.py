"""The Dynamo backend."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from types import CodeType, FunctionType
from typing import Any

import torch
from torch.fx import GraphModule

from tightfit import _torch
from tightfit._backend.chain.backend import ChainBackend
from tightfit._backend.chain.report import explained
from tightfit._backend.compilations import Compilations, warn_at_the_last_compilation
from tightfit._backend.engines import Replicas
from tightfit._backend.graph import Graph
from tightfit._backend.offloading import Offloading
from tightfit._backend.stages import Stages, StandIns
from tightfit._backend.traced import Traced
from tightfit._progress import DIFFERENTIATING, Style
from tightfit._spec.model import PipelineSpec
from tightfit._torch import frames
from tightfit_adapters import without_unread
from tightfit_graph import break_at_sharing_functions, release_host
from tightfit_report import LinkReport, Report, format_size


class EffectsError(Exception):
    """A call cannot be run again from its start, since what it changes would be changed twice."""


class Backend:
    """One budget, shared by every graph that is compiled with this object."""

    __name__ = "tightfit"

    def __init__(
        self,
        spec: PipelineSpec,
        stand_ins: StandIns | None = None,
        progress: Style = "any",
        device: torch.device | None = None,
    ) -> None:
        self.spec, self._stages = spec, Stages(spec, stand_ins or StandIns(), progress)
        self.tracker, self.progress = self._stages.tracker, self._stages.progress
        self.compilations = Compilations(spec.remat.limit is not None, self.progress)
        self.chain, self.replicas = ChainBackend(self._stages), Replicas()
        self.offloading = Offloading(self._stages, self.chain, device)
        self.frame: CodeType | None = None
        """The code of the frame in which a module with blocks is traced whole."""
        self._has_effects = self._is_repeat = False

    def __deepcopy__(self, _: object) -> "Backend":
        """Returns the same backend. Some libraries copy the arguments of every `torch.compile`."""
        return self

    def __call__(self, graph: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        self.compilations.count()
        if self.spec.remat.limit and not self.tracker.running:
            warn_at_the_last_compilation()
        if self.compilations.strict:
            self._has_effects |= frames.changes_python_objects()
            self._check_effects()
        self.tracker.adopt()
        self._stages.warm_up()
        _torch.guard_empty_hooks()

        def compile_graph(kept: range, held: int) -> Any:
            if break_at_sharing_functions(graph):
                return self._traced_again(graph, dynamic=None)
            running = None if self.tracker.has_calls else self.tracker.running
            is_whole = running is not None and frames.is_whole_call(graph, running.frame)
            again = lambda *given: self._traced_again(graph)(*given)  # noqa: E731
            traced = Traced(self._stages, graph, inputs, kept, held)
            return Graph(self._stages, traced, is_whole, again).compile(inputs)

        with self.progress.waiting(DIFFERENTIATING):
            run = without_unread(graph, inputs, self.tracker, compile_graph)
        kept = run if isinstance(run, FunctionType) else lambda *given: run(*given)
        vars(kept)["backend"] = self  # It lives as long as Dynamo keeps this graph.
        return kept

    def _traced_again(self, graph: GraphModule, dynamic: bool | None = False) -> Any:
        compiled = torch.compile(graph, backend=self, dynamic=dynamic)
        return frames.compiling_under(compiled, self.compilations.compiling)

    @contextmanager
    def strictly(self, code: CodeType | None, is_repeat: bool, libraries: int) -> Iterator[None]:
        """Has a graph break in this code raise. If a part of the call has run already, so does
        any change that it makes to a Python object, and plans leave room for the bytes that
        CUDA's `libraries` took for it."""
        self.compilations.strict, self._is_repeat = code, is_repeat
        self._stages.libraries = libraries
        try:
            self._check_effects()
            yield
        except _torch.BackendCompilerFailed as failure:
            if isinstance(failure.inner_exception, EffectsError):
                raise EffectsError from None
            raise
        finally:
            self.compilations.strict, self._is_repeat, self._stages.libraries = None, False, 0

    def _check_effects(self) -> None:
        if self._is_repeat and self._has_effects:
            raise EffectsError

    def note_chain(self, has_tried_largest: bool) -> None:
        self._stages.has_tried_largest |= has_tried_largest

    def report(self, is_brief: bool = False) -> Report:
        step, reports, job = self.tracker.figures(), self._stages.reports, self.chain.job
        calls = Counter(x for x in step.calls if x.needs_gradient and x.key is not job)
        graphs = tuple(replace(reports[graph], calls=count) for graph, count in calls.items())
        links, uncompiled, engine = tuple[LinkReport, ...](), step.uncompiled, step.engine
        offloaded = None
        if job.latest and any(graph.key is job for graph in step.calls):
            (graphs, links), uncompiled = explained(job.latest, is_brief), job.latest.uncompiled
            engine += job.latest.engine
            offloaded = None if is_brief else self.offloading.report()
        return Report(
            budget=step.budget,
            predicted_peak=step.peak - max((graph.waste for graph in step.calls), default=0),
            graphs=graphs,
            chain=links,
            uncompiled_bytes=uncompiled,
            replays=self._stages.runtime.replays,
            engine_bytes=engine,
            parameter_bytes=step.parameters,
            trained_bytes=step.trained,
            allocator=step.allocator,
            allocated_bytes=step.allocated,
            reserved_bytes=step.reserved,
            footprint=step.footprint,
            offloaded=offloaded,
        )

    def summary(self) -> str:
        report = self.report(is_brief=True)
        budget = "no budget" if report.budget is None else f"budget {format_size(report.budget)}"
        peak = format_size(report.predicted_peak)
        parked = sum(graph.offload.parked_bytes for graph in report.graphs if graph.offload)
        parked += sum(link.parked_bytes for link in report.chain)
        away = f", {format_size(parked)} parked" if parked else ""
        if (placer := self.offloading.placer) and placer.away.weight:
            away += f", {format_size(placer.away.weight)} of weights offloaded"
        return f"{budget}, predicted peak {peak}, {report.extra_compute:.0%} extra compute{away}"

    def release(self) -> None:
        """Frees what the runtime holds. Dynamo keeps a backend for longer than its model lives."""
        self._stages.runtime.release()
        if self.spec.remat.offload == "auto":
            release_host()

    def check_spec_was_used(self, declared_largest: bool) -> None:
        """Raises or warns of a setting that had no effect, once a step has shown all its graphs."""
        self._stages.compiler.check_patterns()
        if declared_largest and not self._stages.has_tried_largest:
            warnings.warn(
                "remat.max_sizes was not checked, because the model fixes those sizes while it is "
                "traced. Each larger batch is still planned or refused when it comes.",
                stacklevel=5,
            )
