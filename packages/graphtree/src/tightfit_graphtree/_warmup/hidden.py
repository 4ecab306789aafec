"""Notices, during a warm-up, work that goes around torch's dispatcher.

A capture would miss such a kernel on CPU, and its writes to a copied input on any device. The signs
are bytes that change with no operator, storages that appear with none, and a call of `data_ptr`.
A kernel that happens to change nothing during the warm-up leaves no sign.
"""

import ctypes
import weakref
import zlib
from collections.abc import Iterable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tightfit_graphtree import _torch
from tightfit_graphtree._view import View, as_bytes, offset

_HOST_READS = {"tolist", "numpy", "__array__", "__repr__", "__dlpack__"}


class Checksums:
    """Checksums of the bytes that tensors span, which reveal writes that no operator made."""

    def __init__(self) -> None:
        self.changed = False
        self._sums = weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[int, int, int]]()

    def note(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            storage, start = tensor.untyped_storage(), offset(tensor)
            stop = start + View.of(tensor).span
            low, high, _ = self._sums.get(storage, (start, stop, 0))
            low, high = min(low, start), max(high, stop)
            self._sums[storage] = low, high, _checksum(storage, low, high)

    def check_all(self) -> None:
        self.check(list(self._sums))

    def check(self, storages: Iterable[torch.UntypedStorage]) -> None:
        for storage in storages:
            if not self.changed and storage in self._sums:
                low, high, expected = self._sums[storage]
                self.changed = _checksum(storage, low, high) != expected


def _checksum(storage: torch.UntypedStorage, start: int, stop: int) -> int:
    if storage.device.type not in ("cpu", "cuda") or not start < stop <= storage.nbytes():
        return 0
    data = as_bytes(storage)[start:stop].cpu()
    address = data.untyped_storage().data_ptr() + offset(data)
    return zlib.crc32((ctypes.c_char * (stop - start)).from_address(address))


class Seeds:
    """Notices the default generators being seeded or restored, which a replay would not repeat."""

    def __init__(self) -> None:
        self.changed = False
        self.note()

    def note(self) -> None:
        self._states = self._read()

    def check(self) -> None:
        self.changed |= not all(map(torch.equal, self._states, self._read()))

    def _read(self) -> list[torch.Tensor]:
        generators = torch.default_generator, *torch.cuda.default_generators
        return [generator.get_state() for generator in generators]


class DirectAccess(TorchFunctionMode):
    """A mode that notices the tensor methods which access memory without an operator."""

    def __init__(self) -> None:
        super().__init__()
        self.host_read: str | None = None
        self.took_address = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        # `tensor_split` reads a tensor of indices in C++, before any operator is dispatched.
        splits = name == "tensor_split" and len(_torch.tensors_in((args, kwargs))) > 1
        if splits or name in _HOST_READS:
            self.host_read = f"Tensor.{name} makes the host wait for a tensor's value"
        self.took_address |= name == "data_ptr"
        return func(*args, **(kwargs or {}))
