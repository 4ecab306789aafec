"""The Dynamo backend for the links of a chain, and the other tools that a chain is given."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from types import CodeType, FunctionType
from typing import Any

import torch
from torch.fx import GraphModule

from tightfit import _torch
from tightfit._backend.chain.links import LinkGraph
from tightfit._backend.compilations import Compilations
from tightfit._backend.stages import Stages
from tightfit._backend.traced import Traced
from tightfit._progress import DIFFERENTIATING
from tightfit._torch import frames
from tightfit_adapters import Late, guard, offers_checkpoint, planning_layers, without_unread
from tightfit_chain import (
    Block,
    Deferred,
    Host,
    Job,
    Placer,
    Stacks,
    Step,
    Unfit,
    Untraceable,
    writes_to_its_mask,
)
from tightfit_graph import break_at_sharing_functions, link_to_host
from tightfit_step import Devices, host_room

_Call = Callable[..., Any]
_LOST_SIZE = "is not tracked with proxy"
"""How torch fails on code that traces only at static sizes, such as ring attention in float32."""


class ChainBackend:
    """Compiles the blocks and heads of one budget."""

    __name__ = "tightfit"

    def __init__(self, stages: Stages) -> None:
        self._stages, remat = stages, stages.spec.remat
        fraction = remat.budget.value if remat.budget and remat.budget.kind == "fraction" else None
        self.job = Job(
            stages.tracker, self, fraction, remat.max_recompute, remat.cost == "flops", self._host
        )
        self.running: Step | None = None
        self.placer: Placer | None = None
        self._noted = weakref.WeakValueDictionary[bool, Stacks]()
        """The blocks that the tracker has been shown, by whether the call had gradients."""
        self.is_symbolic = True
        """False if the script has asked for static sizes."""
        self.is_preferred = False
        """True if a model of many equal blocks is never traced whole, as in a dry run."""

    def __deepcopy__(self, _: object) -> "ChainBackend":
        return self

    def __call__(self, graph: GraphModule, inputs: Sequence[Any]) -> _Call:
        stages = self._stages
        if writes_to_its_mask(graph):
            raise Untraceable("it changes its attention mask in place", is_break=False)
        self.job.traces += 1
        stages.warm_up()
        _torch.guard_empty_hooks()

        def compile_graph(kept: range, held: int) -> Any:
            if break_at_sharing_functions(graph):
                return self._traced_again(graph, dynamic=None)
            again = lambda *given: self._traced_again(graph)(*given)  # noqa: E731
            traced = Traced(stages, graph, inputs, kept, held)
            run = (link := LinkGraph(stages, traced, self._step, again)).compile(inputs)
            self.job.has_collectives |= link.has_collectives
            return run

        with stages.progress.waiting(DIFFERENTIATING):
            run = without_unread(graph, inputs, stages.tracker, compile_graph)
        return run if isinstance(run, FunctionType) else lambda *given: run(*given)

    def ready(self, stacks: Stacks, device: torch.device) -> int:
        """Shows the tracker the model, and returns what CUDA's libraries have just taken."""
        stages, started = self._stages, 0
        stages.tracker.adopt()
        if self._noted.get(mode := torch.is_grad_enabled()) is not stacks:
            stages.tracker.note_chained(stacks.roots.values())
            is_absent = stages.settings.card is not None
            devices = replace(Devices.readied({device}, True, has_bias=True), is_absent=is_absent)
            started = 0 if stages.settings.is_total else devices.started
            stages.tracker.prepare(devices)
            self._noted[mode] = stacks  # Not before, so that a refusal comes again.
        return started

    def compiled(
        self, function: _Call, varying: Sequence[str], *, is_whole: bool, most: int
    ) -> _Call:
        compilations = Compilations(True, self._stages.progress, most)
        compilations.strict = function.__code__ if is_whole else None
        sources = varying if self.is_symbolic else ()

        @contextmanager
        def compiling(code: CodeType, cause: Callable[[], str]) -> Iterator[bool]:
            before, self.job.has_garbage = self.job.traces, True
            with (
                compilations.compiling(code, cause) as may_compile,
                frames.for_a_link(sources, Deferred),
            ):
                yield may_compile
                if self.job.traces > before:
                    compilations.count()

        def compiled(dynamic: bool | None) -> _Call:
            plain = torch.compile(function, backend=self, dynamic=dynamic)
            made: _Call = frames.compiling_under(plain, compiling)
            return made

        run = compiled(None if self.is_symbolic else False)

        def call(*args: Any) -> Any:
            nonlocal run, sources
            try:
                return run(*args)
            except _torch.BackendCompilerFailed as failure:
                if isinstance(failure.inner_exception, Unfit | Untraceable):
                    raise failure.inner_exception.with_traceback(None) from None
                if not (sources and _LOST_SIZE in str(failure.inner_exception)):
                    raise
            except frames.GraphBreakError as error:
                raise Untraceable(str(error), not error.is_limit, error.is_limit) from None
            run, sources = compiled(dynamic=False), ()
            return call(*args)

        return call

    def may_checkpoint(self, block: Block, arguments: Sequence[Any]) -> bool:
        return offers_checkpoint(block.module, block.parents, arguments)

    def is_disabled(self) -> bool:
        running = self._stages.tracker.running
        return running is not None and frames.is_disabled_by_a_caller(running.frame)

    def planning(self, blocks: Sequence[Block]) -> AbstractContextManager[object]:
        return planning_layers({block.module for block in blocks})

    def guard(self, value: Any, dependents: Sequence[torch.Tensor]) -> None:
        if isinstance(value, Late):
            value.dependents += dependents
        else:
            guard((value, each) for each in dependents)

    def _step(self) -> Step:
        if self.running is None:
            raise LookupError("No step of this chain is running.")
        return self.running

    def _traced_again(self, graph: GraphModule, dynamic: bool | None = False) -> Any:
        compilations = Compilations(True, self._stages.progress)
        return frames.compiling_under(
            torch.compile(graph, backend=self, dynamic=dynamic), compilations.compiling
        )

    def host_budget(self, device: torch.device) -> int:
        settings = self._stages.settings
        if settings.host_budget is None:
            return host_room(settings.card is not None or device.type != "cpu")
        return settings.host_budget

    def _host(self, device: torch.device) -> Host:
        """Returns where activations may be parked, beside the weights that are offloaded."""
        host, taken = self.whole_host(device), sum(self.placer.away) if self.placer else 0
        return Host(max(host.room - taken, 0), host.limit - taken, host.speed)

    def whole_host(self, device: torch.device) -> Host:
        settings = self._stages.settings
        if not settings.offload:
            return Host()
        limit = self.host_budget(device)
        if settings.card:
            return Host(limit, limit, settings.card.link)
        link = link_to_host(device, limit)
        return Host(link.room, limit, link.speed)
