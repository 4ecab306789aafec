"""Runs a call for real and writes down its `Trace`."""

import gc
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from tightfit_graphtree import _ops, _torch
from tightfit_graphtree._arguments import SCALARS, Arguments
from tightfit_graphtree._graph import Graph
from tightfit_graphtree._memory.arena import POISON
from tightfit_graphtree._torch import Op
from tightfit_graphtree._trace import (
    Alias,
    Call,
    Clock,
    Constant,
    Fresh,
    Hollow,
    Lifetime,
    Loose,
    Result,
    Trace,
)
from tightfit_graphtree._view import View, as_bytes, is_loss_like, is_plain, offset
from tightfit_graphtree._warmup.borrow import Borrower
from tightfit_graphtree._warmup.hidden import Checksums, DirectAccess, Seeds

_Storage = torch.UntypedStorage


@dataclass(frozen=True)
class _Input:
    lifetime: Lifetime
    tensor: weakref.ref[torch.Tensor]
    offset: int


class WarmUp(_torch.Interceptor):
    def __init__(self, graph: Graph, clock: Clock, borrower: Borrower | None) -> None:
        super().__init__()
        self._graph, self._clock, self._borrower = graph, clock, borrower
        self._start = clock.tick()
        self._inputs: dict[int, _Input] = {}
        self._positions = weakref.WeakKeyDictionary[_Storage, list[int]]()
        self._indices = weakref.WeakKeyDictionary[_Storage, int]()
        self._strangers: set[weakref.ref[_Storage]] = set()
        self._buffers: list[Lifetime] = []
        self._calls: list[Call] = []
        self._devices: set[torch.device] = set()
        self._versioned: set[int] = set()
        self._pinned: set[int] = set()
        self._transient = self._incoming = 0
        self._objection: str | None = None
        self._checksums = Checksums() if graph.opaque is None else None
        self._seeds = Seeds() if graph.opaque is None else None

    def run(
        self, arguments: Arguments, owner: Hashable, in_arena: Callable[[torch.Tensor], bool]
    ) -> tuple[Any, Trace]:
        loose = self._meet(arguments, in_arena)
        access = DirectAccess()
        with nullcontext() if self._graph.is_placed else access, self.active():
            outputs = self._graph.visible(arguments.take())
        self._object(access.host_read)
        if self._seeds and self._seeds.changed:
            self._object("it sets the state of a random number generator")
        leaves, structure = _torch.flatten(outputs)
        tensors = self._admit(_torch.tensors_in(leaves))
        self._check_outputs(leaves, tensors)
        opaque = bool(self._graph.opaque) or self._saw_hidden_work(tensors, access)
        written = self._versioned | self._graph.mutated_inputs
        if opaque:
            self._buffers, written = [], set(self._inputs)
            self._indices.clear()
            results = tuple(self._result(leaf, self._input_under) for leaf in leaves)
            self._calls = [Call(None, (), results, structure, writes=True)]
        elif self._graph.is_placed:  # a kernel may have turned an input into an output, in place
            for tensor in tensors:
                written.update(self._positions.get(tensor.untyped_storage(), ()))
        self._clock.outputs.update(
            storage
            for tensor in tensors
            if (storage := tensor.untyped_storage()) in self._indices and not is_loss_like(tensor)
        )
        died = {position: each.lifetime.died for position, each in self._inputs.items()}
        return outputs, Trace(
            owner=owner,
            device=self._device(),
            start=self._start,
            end=self._clock.now + 1,
            calls=tuple(self._calls),
            buffers=tuple(self._buffers),
            released={} if opaque else {at: tick for at, tick in died.items() if tick is not None},
            loose=loose,
            written=frozenset(written & self._inputs.keys()),
            versioned=frozenset(self._versioned),
            pinned=frozenset(self._pinned),
            beside=self._transient + self._incoming,
            opaque=opaque,
            objection=self._objection,
        )

    def operator(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self._object(_ops.objection(op, args, kwargs))
        is_literal = op is torch.ops.aten.lift_fresh.default
        given = [] if is_literal else self._admit(_torch.tensors_in((args, kwargs)))
        inputs = [at for t in given for at in self._positions.get(t.untyped_storage(), ())]
        if "as_strided" in _ops.name(op):
            self._pinned.update(inputs)
        if _ops.changes_metadata(op) and any(self._inputs[at].tensor() is args[0] for at in inputs):
            self._object(f"{op} changes the shape of an input")
        if _ops.launches_nothing(op):
            return op(*args, **kwargs)

        written = [tensor for tensor in _ops.written(op, args, kwargs) if is_plain(tensor)]
        shapes = tuple(tensor.shape for tensor in given)
        if self._checksums:
            self._checksums.check(tensor.untyped_storage() for tensor in given)
        seeds = self._seeds if _ops.may_draw(op) else None
        if seeds:
            seeds.check()
        result = (self._borrower.run if self._borrower else _ops.run)(op, args, kwargs)
        if seeds:
            seeds.note()
        if shapes != tuple(tensor.shape for tensor in given):
            self._object(f"{op} resizes its out= argument")
        for tensor in written:
            self._versioned.update(self._positions.get(tensor.untyped_storage(), ()))
        self._note(op, given, shapes, written, result)
        return result

    def kernel(self, run: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self._admit(_torch.tensors_in((args, kwargs)))
        return run(*args, **kwargs)

    def _note(
        self,
        op: Op,
        given: list[torch.Tensor],
        shapes: tuple[torch.Size, ...],
        written: list[torch.Tensor],
        result: Any,
    ) -> None:
        def argument_under(tensor: torch.Tensor) -> tuple[int, int] | None:
            storage = tensor.untyped_storage()
            sharing = [i for i, each in enumerate(given) if each.untyped_storage() is storage]
            index = next((i for i in sharing if given[i] is tensor), sharing[0] if sharing else -1)
            return (index, offset(given[index])) if sharing else None

        before = len(self._buffers)
        leaves, structure = _torch.flatten(result)
        results = tuple(self._result(leaf, argument_under) for leaf in leaves)
        self._calls.append(Call(op, shapes, results, structure, bool(written)))
        made = self._admit(_torch.tensors_in(leaves))
        if _ops.allocates(op):
            self._transient = max(self._transient, sum(b.nbytes for b in self._buffers[before:]))
        if self._checksums:
            if _ops.is_uninitialised(op) and made:  # or recycled bytes might equal what is written
                as_bytes(made[0].untyped_storage()).fill_(POISON)
            self._checksums.note([*written, *made])

    def _result(self, leaf: Any, under: Callable[[torch.Tensor], tuple[int, int] | None]) -> Result:
        if not isinstance(leaf, torch.Tensor):
            return Constant(leaf)
        if not is_plain(leaf):
            return Constant(None)  # `_admit` objects to it
        if (found := under(leaf)) is not None:
            return Alias(found[0], View.of(leaf, found[1]))
        if not leaf.numel():
            return Hollow(View.of(leaf), leaf.device)
        storage = leaf.untyped_storage()
        if storage not in self._indices:
            self._indices[storage] = len(self._buffers)
            self._buffers.append(Lifetime(storage, self._clock, self._clock.tick()))
        return Fresh(self._indices[storage], View.of(leaf))

    def _input_under(self, output: torch.Tensor) -> tuple[int, int] | None:
        sharing = self._positions.get(output.untyped_storage(), [])
        if len(sharing) > 1:
            self._object("it is opaque, and returns a view of memory that several inputs share")
        return (sharing[0], self._inputs[sharing[0]].offset) if sharing else None

    def _meet(
        self, arguments: Arguments, in_arena: Callable[[torch.Tensor], bool]
    ) -> tuple[Loose, ...]:
        loose = []
        for position in arguments.tensors():
            tensor = arguments.values[position]
            storage = tensor.untyped_storage()
            lifetime = Lifetime(storage, self._clock, self._start)
            self._inputs[position] = _Input(lifetime, weakref.ref(tensor), offset(tensor))
            self._positions.setdefault(storage, []).append(position)
            if storage not in self._clock.outputs and not in_arena(tensor):
                loose.append(Loose(position, View.of(tensor).span, weakref.ref(storage)))
                if self._graph.role != "backward":
                    self._clock.inputs.add(storage)
                elif storage not in self._clock.inputs:
                    self._incoming += loose[-1].nbytes
        tensors = self._admit([arguments.values[position] for position in self._inputs])
        if self._checksums:
            self._checksums.note(tensors)
        return tuple(loose)

    def _admit(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """Checks tensors that the call touches, and returns those that have a storage."""
        plain = [tensor for tensor in tensors if is_plain(tensor)]
        if len(plain) < len(tensors):
            self._object("it uses a sparse, quantised, conjugate or subclassed tensor")
        for tensor in plain:
            if tensor.requires_grad and torch.is_grad_enabled():
                self._object("it uses a tensor that requires a gradient while autograd is on")
            if tensor.numel():
                self._devices.add(tensor.device)
                storage = tensor.untyped_storage()
                if storage not in self._indices and storage not in self._positions:
                    self._strangers.add(weakref.ref(storage))
        return plain

    def _check_outputs(self, leaves: list[Any], tensors: list[torch.Tensor]) -> None:
        for leaf in leaves:
            if not isinstance(leaf, (torch.Tensor, *SCALARS)):
                self._object(f"it returns a {type(leaf).__name__}, not a tensor or a scalar")
        returned = {self._indices.get(tensor.untyped_storage()) for tensor in tensors}
        others = [each for index, each in enumerate(self._buffers) if index not in returned]
        if self._objection is None and any(each.died is None for each in others):
            gc.collect()
            if any(each.died is None for each in others):
                self._object("it keeps a tensor that it made and does not return")

    def _saw_hidden_work(self, outputs: list[torch.Tensor], access: DirectAccess) -> bool:
        if self._checksums is None:
            return False
        self._checksums.check_all()
        return (
            self._checksums.changed
            or access.took_address
            or any(stranger() is None for stranger in self._strangers)
            or any(weakref.ref(each.untyped_storage()) in self._strangers for each in outputs)
        )

    def _device(self) -> torch.device:
        names = sorted(map(str, self._devices)) or ["cpu"]
        if len(names) > 1:
            kind = "CPU tensors beside others" if "cpu" in names else "several devices"
            self._object(f"it uses {kind} ({', '.join(names)})")
        device = torch.device(names[-1])
        if device.type not in ("cpu", "cuda"):
            self._object(f"it runs on {device}, and only CPU and CUDA can be recorded")
        return device

    def _object(self, reason: str | None) -> None:
        self._objection = self._objection or reason
