"""Calls a callable once more, with every buffer at its planned address and no kernel running."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tightfit_graphtree import _ops, _torch
from tightfit_graphtree._graph import Graph
from tightfit_graphtree._memory.device import Device, Replay, Submit
from tightfit_graphtree._torch import Op, Structure
from tightfit_graphtree._trace import (
    Alias,
    Call,
    Constant,
    Fresh,
    Hollow,
    Result,
    Trace,
    Uncapturable,
)
from tightfit_graphtree._view import View, offset, unexpanded

_Storage = torch.UntypedStorage


@dataclass(frozen=True)
class Captured:
    replay: Replay
    outputs: tuple[Result, ...]
    structure: Structure
    constants: tuple[tuple[torch.Tensor, _Storage], ...]
    """Tensors that the callable reads but was not passed, such as the weights in a closure."""


def capture(
    graph: Graph, trace: Trace, device: Device, inputs: list[Any], addresses: Mapping[int, int]
) -> Captured:
    """Records one call. `inputs` stand in for the real ones, each with its own storage object."""
    capturer = _Capturer(trace, addresses, inputs)
    generators = [each for each in inputs if isinstance(each, torch.Generator)]
    replay = device.capture(lambda submit: capturer.run(graph, inputs, submit), generators)
    return Captured(replay, *capturer.outputs, tuple(capturer.constants.values()))


class _Capturer(_torch.Interceptor):
    outputs: tuple[tuple[Result, ...], Structure]
    _submit: Submit

    def __init__(self, trace: Trace, addresses: Mapping[int, int], inputs: list[Any]) -> None:
        super().__init__()
        self.constants: dict[int, tuple[torch.Tensor, _Storage]] = {}
        self._trace, self._addresses = trace, addresses
        self._calls = iter(trace.calls)
        self._buffers = weakref.WeakKeyDictionary[_Storage, int]()
        self._inputs = weakref.WeakKeyDictionary[_Storage, tuple[int, int]]()
        self._due: dict[int, list[weakref.ref[_Storage]]] = {}
        for position, value in enumerate(inputs):
            if isinstance(value, torch.Tensor) and value.numel():
                self._inputs[value.untyped_storage()] = position, offset(value)
                self._expect_end(value.untyped_storage(), trace.released.get(position))

    def run(self, graph: Graph, inputs: list[Any], submit: Submit) -> None:
        self._submit = submit
        if self._trace.opaque:
            call = next(self._calls)
            leaves = self._results(call, inputs)
            submit(_run_and_copy, (graph.function, (inputs,), {}, _targets(call, leaves)), {})
            structure = call.structure
        else:
            with self.active():
                outputs = graph.visible(inputs)
            leaves, structure = _torch.flatten(outputs)
        if (missing := next(self._calls, None)) is not None:
            raise Uncapturable(f"it called {missing.op} in its warm-up, and not the next time")
        self.outputs = tuple(map(self._describe, leaves)), structure

    def operator(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if reason := _ops.objection(op, args, kwargs):
            raise Uncapturable(reason)
        given = self._hold(args, kwargs)
        if _ops.launches_nothing(op):
            return op(*args, **kwargs)
        if op is torch.ops.aten.lift_fresh.default:
            given = []
        call = next(self._calls, None)
        if call is None or call.op is not op or call.shapes != tuple(t.shape for t in given):
            raise Uncapturable(f"it calls {op} in a way that it did not in its warm-up")
        leaves = self._results(call, given)
        targets = _targets(call, leaves)
        fresh = [target for target in targets if target is not None]
        only_aliases = call.results and all(isinstance(each, Alias) for each in call.results)
        if _ops.is_uninitialised(op) or (only_aliases and not call.writes):
            pass
        elif not fresh:
            self._submit(op, args, kwargs)
        elif len(fresh) == len(leaves) and (launch := _ops.into(op, args, kwargs, fresh)):
            self._submit(*launch)
        else:
            self._submit(_run_and_copy, (op, args, kwargs, targets), {})
        return _torch.unflatten(leaves, call.structure)

    def kernel(self, run: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._hold(args, kwargs)
        self._submit(run, args, kwargs)

    def _hold(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        tensors = _torch.tensors_in((args, kwargs))
        for tensor in tensors:
            storage = tensor.untyped_storage()
            if tensor.numel() and storage not in self._buffers and storage not in self._inputs:
                self.constants.setdefault(id(storage), (tensor, storage))
        return tensors

    def _results(self, call: Call, given: Sequence[Any]) -> list[Any]:
        storages: dict[int, _Storage] = {}
        leaves = []
        for result in call.results:
            match result:
                case Fresh(buffer, view):
                    if buffer not in storages:
                        storages[buffer] = self._place(buffer)
                    leaves.append(view.on(storages[buffer]))
                case Alias(argument, view):
                    leaves.append(view.beside(given[argument]))
                case Hollow():
                    leaves.append(result.make())
                case Constant(value):
                    leaves.append(value)
        return leaves

    def _place(self, buffer: int) -> _Storage:
        lifetime = self._trace.buffers[buffer]
        if any(storage() is not None for storage in self._due.pop(lifetime.born, ())):
            raise Uncapturable("it holds on to a tensor for longer than it did in its warm-up")
        storage = _torch.storage_at(self._addresses[buffer], lifetime.nbytes, self._trace.device)
        self._buffers[storage] = buffer
        self._expect_end(storage, lifetime.died)
        return storage

    def _expect_end(self, storage: _Storage, tick: int | None) -> None:
        """Notes that `storage` must be dead by `tick`, when a new buffer may reuse its bytes."""
        if tick is not None:
            self._due.setdefault(tick, []).append(weakref.ref(storage))

    def _describe(self, leaf: Any) -> Result:
        if not isinstance(leaf, torch.Tensor):
            return Constant(leaf)
        if not leaf.numel():
            return Hollow(View.of(leaf), leaf.device)
        storage = leaf.untyped_storage()
        if storage in self._buffers:
            return Fresh(self._buffers[storage], View.of(leaf))
        if storage in self._inputs:
            position, origin = self._inputs[storage]
            return Alias(position, View.of(leaf, origin))
        return Constant(leaf)


def _targets(call: Call, leaves: list[Any]) -> list[torch.Tensor | None]:
    pairs = zip(call.results, leaves, strict=True)
    return [leaf if isinstance(result, Fresh) else None for result, leaf in pairs]


def _run_and_copy(
    run: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    targets: Sequence[torch.Tensor | None],
) -> None:
    # Lists are copied because a boxed callable empties the one that it is given.
    result = run(*(list(each) if type(each) is list else each for each in args), **kwargs)
    leaves = [result] if isinstance(result, torch.Tensor) else _torch.flatten(result)[0]
    for target, leaf in zip(targets, leaves, strict=True):
        if target is None:
            continue
        if leaf.shape != target.shape:
            raise RuntimeError(
                f"{run} returned shape {tuple(leaf.shape)}, and was recorded with "
                f"{tuple(target.shape)}. A recording needs shapes that do not depend on data: tag "
                "the operator torch.Tag.dynamic_output_shape, and its graph will run uncaptured."
            )
        unexpanded(target).copy_(unexpanded(leaf) if 0 in target.stride() else leaf)
