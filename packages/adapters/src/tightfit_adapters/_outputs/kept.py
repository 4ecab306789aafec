"""Keeps a tensor that the script can change, such as the head's weight, as it was at a call.

Nothing is copied until an update is about to change it. Any other change is found by a checksum,
since a write through `.data` or by a fused kernel leaves no other trace.
"""

import tempfile
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from tightfit_adapters import _torch
from tightfit_step import install_patch, is_gathered, weight_behind

_COLUMNS = 251
"""A prime, so that rows which trade places change the checksum."""
CHECKSUM_BYTES = 4096
"""Room for one checksum, and for the sums that it is made from."""
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


class Kept:
    """A tensor as it was, which shares the tensor's memory and its place in autograd's graph.

    Optimizers are watched until the `user` is released.
    """

    def __init__(self, tensor: torch.Tensor, user: object) -> None:
        self.alias: torch.Tensor = _Alias.apply(tensor)
        self.checksum = _checksum(_span(tensor))
        self.copy: torch.Tensor | None = None
        """A copy of its memory, off the device."""
        weight = weight_behind(tensor)
        self.is_gathered, self._weight = is_gathered(tensor), weakref.ref(weight)
        self._home = None if weight is tensor else weight
        """The weight on the host, if the tensor stands in for one and will be emptied."""
        if isinstance(tensor, torch.nn.Parameter) or (tensor.requires_grad and tensor.is_leaf):
            install_patch(_watch_optimizers, user, _watch_optimizers)
            _WEIGHTS.setdefault(weight, _Weight()).holders.add(self)
        if tensor.requires_grad and tensor.is_leaf:
            with torch.inference_mode(False):
                node = torch.autograd.graph.get_gradient_edge(tensor).node
            handle = node.register_prehook(partial(_before_gradient, self._weight))
            weakref.finalize(self, handle.remove)

    def copy_out(self) -> None:
        """Copies a weight off the device now."""
        _WEIGHTS[self._weight()].copy_out()

    def value(self) -> torch.Tensor | None:
        """Returns the tensor as it was, or None if that is lost."""
        alias = self.alias
        if alias.untyped_storage().nbytes() and self._is(_span(alias)):  # Sharding empties it.
            return alias
        copy = _span(self._home) if self.copy is None and self._home is not None else self.copy
        if copy is None or not self._is(span := copy.to(alias.device)):
            return None
        earlier: torch.Tensor = _Alias.apply(alias)
        earlier.data = span.view(alias.dtype).as_strided(alias.shape, alias.stride())
        return earlier

    def off_device(self) -> torch.Tensor:
        """Returns a copy of its memory as it is now."""
        if self._home is None:
            return _off_device(_span(self.alias))
        return _off_device(_span(self._home)) if self.alias.is_cpu else _span(self._home).clone()

    def _is(self, span: torch.Tensor) -> bool:
        return torch.equal(_checksum(span), self.checksum)


class _Alias(torch.autograd.Function):
    """An alias that, unlike a view, keeps its history when the tensor is written to."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(_: Any, *gradient: Any) -> Any:
        return gradient


@dataclass
class _Weight:
    """A weight that results still need."""

    holders: weakref.WeakSet[Kept] = field(default_factory=weakref.WeakSet)
    is_announced: bool = False
    """True if its latest update came in an optimizer's `step()`, after backward."""
    latest: tuple[torch.Tensor, torch.Tensor] | None = None
    """A checksum and its copy, which the calls of one update share."""

    def copy_out(self) -> None:
        for holder in [each for each in self.holders if each.copy is None]:
            with suppress(OSError):  # A full disk must not stop a script that reads nothing.
                if not (self.latest and torch.equal(self.latest[0], holder.checksum)):
                    self.latest = None
                    self.latest = holder.checksum, holder.off_device()
                holder.copy = self.latest[1]
            self.holders.discard(holder)


_WEIGHTS = WeakIdKeyDictionary()


def spare_weights(weights: Iterable[torch.Tensor]) -> None:
    """Copies those that results still need off the device, before an engine empties them."""
    for weight in weights:
        if weight in _WEIGHTS:
            _WEIGHTS[weight].copy_out()


def _before_gradient(weight: "weakref.ref[torch.Tensor]", _: object) -> None:
    """Copies the weight now if its update may come by hand, in a hook or in a closure."""
    if (tensor := weight()) is not None:
        watched = _WEIGHTS[tensor]
        if not watched.is_announced or _torch.has_hooks_after_storing(tensor):
            watched.copy_out()


def _watch_optimizers() -> Callable[[], None]:
    def before_update(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        has_closure = any(map(callable, [*args[1:], *kwargs.values()]))
        own = {id(each) for group in optimizer.param_groups for each in group["params"]}
        for tensor, watched in list(_WEIGHTS.items()):
            if id(tensor) in own and (has_closure or tensor.grad is not None):
                if tensor.grad is not None:
                    watched.copy_out()
                watched.is_announced, watched.latest = not has_closure, None

    def undo() -> None:
        remove_hook()
        for watched in list(_WEIGHTS.values()):  # Nothing will announce their next update.
            watched.copy_out()
            watched.is_announced, watched.latest = False, None

    remove_hook = _torch.before_updates(before_update)
    return undo


def _span(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a tensor's memory from the first element to the last, as integers."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    flat = tensor.detach().as_strided([last + 1 if tensor.numel() else 0], [1])
    return flat.view(_INTEGERS[min(tensor.element_size(), 4)])


def _checksum(span: torch.Tensor) -> torch.Tensor:
    """Returns column sums that wrap around, and the last elements, which show a uniform change."""
    rows = span[: len(span) - len(span) % _COLUMNS].view(-1, _COLUMNS)
    return torch.cat([rows.sum(0, dtype=span.dtype), span[-_COLUMNS:]])


def _off_device(span: torch.Tensor) -> torch.Tensor:
    """Returns a copy in pinned memory from a card, and in a nameless file from the CPU."""
    if not span.is_cpu:
        return span.to("cpu", non_blocking=span.is_cuda)
    with tempfile.TemporaryFile() as file:
        # `numpy()` would forbid resizing the storage, as FSDP2 does.
        file.write((array := np.from_dlpack(span)).data)
        file.flush()
        return torch.from_numpy(np.memmap(file, array.dtype, mode="c"))
