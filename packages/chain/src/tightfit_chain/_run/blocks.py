"""Runs one call of a block: as a graph, as several, or uncompiled."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType
from typing import Any

import torch

from tightfit_chain import _torch
from tightfit_chain._deferred import program
from tightfit_chain._deferred.program import Program, is_real, program_for
from tightfit_chain._deferred.tensor import Deferred, resolved
from tightfit_chain._find.blocks import Block
from tightfit_chain._run.job import Job, Untraceable
from tightfit_chain._run.ledger import Call, Ledger
from tightfit_chain._run.streamed import Streamed
from tightfit_chain._run.uncompiled import Uncompiled
from tightfit_step import plain_tensors

_Call = Callable[..., Any]
_TRACES, _TRACES_WITHOUT_A_CHECKPOINT = 8, 64
"""How often a kind of block is traced before it runs uncompiled."""
_IN_A_ROW = 3
"""After this many equal blocks in a row have each needed a trace, the others run uncompiled."""


@dataclass
class _Kind:
    """What is known of one kind of block in one mode."""

    run: _Call
    has_breaks: bool = False
    why_uncompiled: str = ""
    measured: dict[Hashable, Uncompiled] = field(default_factory=dict)


class Blocks:
    """Calls the blocks of one step."""

    def __init__(self, job: Job, streamed: Streamed | None, fills_cache: bool) -> None:
        self._streamed, self._fills_cache = streamed, fills_cache
        self._job, self._traced_in_a_row = job, Counter[_Call]()
        self.has_run_uncompiled = self.has_given_up = False
        """True if blocks that Dynamo could trace one by one run uncompiled, with no checkpoint."""

    def call(
        self,
        ledger: Ledger,
        block: Block,
        forward: _Call,
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> Any:
        job, args = self._job, _with_gradient(block.module, args)
        why = "it is called under torch.compiler.disable" * job.tools.is_disabled()
        why = why or "it fills a cache, and would need a trace of its own" * self._fills_cache
        key = block.kind, torch.is_grad_enabled(), block.module.training, why
        may_checkpoint = partial(job.tools.may_checkpoint, block, [*args, *kwargs.values()])
        if (kind := job.kinds.get(key)) is None:
            most = _TRACES if may_checkpoint() else _TRACES_WITHOUT_A_CHECKPOINT
            kind = job.kinds[key] = _Kind(self._compiled(block, is_whole=True, most=most))
            kind.why_uncompiled = why
        while not kind.why_uncompiled:
            try:
                links, result = (
                    ledger.links,
                    self._traced(kind, forward, args, kwargs, may_checkpoint),
                )
            except Untraceable as error:
                if job.has_collectives and error.is_limit:
                    # Other ranks may still run it compiled, and so would not repeat them.
                    is_whole, self._traced_in_a_row[kind.run] = not kind.has_breaks, 0
                    kind.run = self._compiled(block, is_whole, _TRACES_WITHOUT_A_CHECKPOINT)
                elif error.is_break and not may_checkpoint():
                    most = _TRACES_WITHOUT_A_CHECKPOINT
                    kind.run, kind.has_breaks = (
                        self._compiled(block, is_whole=False, most=most),
                        True,
                    )
                else:
                    kind.why_uncompiled = error.why
            else:
                if self._streamed and ledger.links == links:  # Only a link's weights are planned.
                    kind.why_uncompiled = "Dynamo compiles no part of it"
                return result
        args, kwargs = resolved((args, kwargs))
        self.has_run_uncompiled = True
        with ledger.unmetered():
            return self._uncompiled(ledger, kind, block, forward, args, kwargs, may_checkpoint())

    def _compiled(self, block: Block, is_whole: bool, most: int) -> _Call:
        """Returns a compiled `_run_block` with code of its own, by which Dynamo tells it apart."""
        name = (
            f"{type(block.module).__name__}_{id(self._job):x}_{len(self._job.kinds)}_{is_whole:d}"
        )
        function = FunctionType(_run_block.__code__.replace(co_name=name), globals())
        is_images = any(
            isinstance(x, torch.nn.Conv2d | torch.nn.Conv3d) for x in block.module.modules()
        )
        varying = (
            () if is_images else ("args", "kwargs")
        )  # Convolutions are slow at symbolic sizes.
        return self._job.tools.compiled(function, varying, is_whole=is_whole, most=most)

    def _traced(
        self,
        kind: _Kind,
        forward: _Call,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        may_checkpoint: Callable[[], bool],
    ) -> Any:
        if self._traced_in_a_row[kind.run] >= _IN_A_ROW and not kind.has_breaks:
            self.has_given_up |= not may_checkpoint()
            raise Untraceable(
                "each block needs a trace of its own, as if it read its index", False, True
            )
        before = self._job.traces
        result = kind.run(
            forward, tuple(map(_as_recipe, args)), {k: _as_recipe(x) for k, x in kwargs.items()}
        )
        is_new = self._job.traces > before
        self._traced_in_a_row[kind.run] = (self._traced_in_a_row[kind.run] + 1) * is_new
        return result

    def _uncompiled(
        self,
        ledger: Ledger,
        kind: _Kind,
        block: Block,
        forward: _Call,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        may_checkpoint: bool,
    ) -> Any:
        job, module, inputs = self._job, block.module, plain_tensors((args, kwargs))
        if not inputs:
            return forward(*args, **kwargs)
        leaves = [each for each in module.parameters() if each.requires_grad]
        has_backward = torch.is_grad_enabled() and any(x.requires_grad for x in (*inputs, *leaves))
        first = inputs[0]
        forms = tuple((each.dim(), each.dtype, each.requires_grad) for each in inputs)
        casts = torch.is_autocast_enabled(first.device.type)
        key = forms, len(leaves), casts, may_checkpoint, job.tracker.room.use.adds
        if key not in kind.measured:
            why = kind.why_uncompiled
            kind.measured[key] = Uncompiled(
                why, may_checkpoint, module, first, has_backward, job.counts_flops
            )
        sizes = tuple((str(axis), side) for axis, side in enumerate(first.shape))
        call = Call(
            block.name, kind.measured[key], sizes, inputs, leaves * has_backward, has_backward
        )
        in_place = self._streamed.rerunning(block.name) if self._streamed else nullcontext
        again = partial(_again, partial(job.tools.planning, [block]), in_place)
        return kind.measured[key].run(ledger, call, module, forward, args, kwargs, again)


@contextmanager
def _again(*contexts: Callable[[], AbstractContextManager[object]]) -> Iterator[None]:
    with ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context())
        yield


def _run_block(call: _Call, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """What Dynamo traces. A mask is made inside the graph, where it can be made in tiles."""
    args = [x()[0] if isinstance(x, Program) else x for x in args]
    return call(*args, **{k: x()[0] if isinstance(x, Program) else x for k, x in kwargs.items()})


def writes_to_its_mask(graph: torch.fx.GraphModule) -> bool:
    """True if a block's graph changes its mask. Later blocks make their own, and would miss it."""
    traces = ((node, node.meta.get("stack_trace") or "") for node in graph.graph.nodes)
    made = (
        x
        for x, trace in traces
        if _run_block.__code__.co_filename in trace and program.__file__ in trace
    )
    values = (node.meta.get("example_value") for node in made)
    return any(_torch.version(each) for each in values if isinstance(each, torch.Tensor))


def _as_recipe(argument: Any) -> Any:
    if isinstance(argument, Deferred) and argument.value.is_mask and not is_real(argument.value):
        return program_for([argument.value])
    return resolved(argument)


def _with_gradient(module: torch.nn.Module, args: Sequence[Any]) -> Sequence[Any]:
    """Has a trained block's input need a gradient, so that the first shares the others' trace."""
    first = resolved(args[0]) if args and isinstance(args[0], torch.Tensor) else None
    if first is None or first.requires_grad or not torch.is_grad_enabled():
        return args
    is_plain = _torch.is_dense(first) and first.is_floating_point() and not first.is_inference()
    if not (is_plain and any(each.requires_grad for each in module.parameters())):
        return args
    return _torch.Alias.apply(first, first.new_empty(0).requires_grad_()), *args[1:]
