"""Measures the tensors that uncompiled code makes, on any device and beside any profiler.

It sees each op's results. Of what kernels take inside themselves it knows only a product's sums.
"""

import math
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from tightfit_step import _torch

_PRODUCTS = {"aten::mm", "aten::addmm", "aten::addmm_", "aten::bmm", "aten::baddbmm"}


class Meter(_torch.Watching):
    """`peak` is the most that the tensors made under it have held at once."""

    counts_while_compiling = False
    """Under DDP, Dynamo leaves a mode on while it traces."""

    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0
        self._watches: dict[int, weakref.ref[torch.UntypedStorage]] = {}

    def saw(self, op: Any, given: Any, result: Any) -> None:
        if _torch.is_compiling() and not self.counts_while_compiling:
            return
        old = {id(tensor.untyped_storage()) for tensor in _torch.plain_tensors(given)}
        for storage in (tensor.untyped_storage() for tensor in _torch.plain_tensors(result)):
            if id(storage) not in old and id(storage) not in self._watches:
                self._count(storage)
        if op.name() in _PRODUCTS and _torch.is_summed_in_float32(result):
            self.peak = max(self.peak, self.live + 4 * math.prod(result.shape[-2:]))

    @contextmanager
    def reading(self) -> Iterator[None]:
        self.start()
        try:
            yield
        finally:
            self.stop()

    def _count(self, storage: torch.UntypedStorage) -> None:
        key, size = id(storage), storage.nbytes()

        def release(_: object) -> None:
            self.live -= size
            del self._watches[key]

        self._watches[key] = weakref.ref(storage, release)
        self.live += size
        self.peak = max(self.peak, self.live)
