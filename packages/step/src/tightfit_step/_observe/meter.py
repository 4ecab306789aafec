"""Measures the tensors that uncompiled code makes, on any device and beside any profiler.

It sees each op's results. Of what kernels take inside themselves it knows only a product's sums.
"""

import math
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from tightfit_step import _torch
from tightfit_step._observe.storages import LiveStorages

NUMBERS = 1024
"""Room for the tensors that torch wraps Python numbers in, which no meter sees."""
_PRODUCTS = {"aten::mm", "aten::addmm", "aten::addmm_", "aten::bmm", "aten::baddbmm"}


class Meter(_torch.Watching):
    """A dispatch mode whose `peak` is the most that the tensors made under it have held at once."""

    counts_while_compiling = False
    """Under DDP, Dynamo leaves a mode on while it traces."""
    has_seen_collectives = False
    label: Hashable = None
    """What the tensors that are made from now on are counted under."""

    def __init__(self) -> None:
        super().__init__()
        self.peak, self.storages = 0, LiveStorages()

    @property
    def live(self) -> int:
        return self.storages.bytes().total()

    def saw(self, op: Any, given: Any, result: Any) -> None:
        if _torch.is_compiling() and not self.counts_while_compiling:
            return
        self.has_seen_collectives |= "c10d" in getattr(op, "namespace", "")
        old = {id(tensor.untyped_storage()) for tensor in _torch.plain_tensors(given)}
        made = (x for x in _torch.plain_tensors(result) if id(x.untyped_storage()) not in old)
        self.storages.add(self.label, made)
        has_sums = op.name() in _PRODUCTS and _torch.is_summed_in_float32(result)
        self.peak = max(
            self.peak, self.live + (4 * math.prod(result.shape[-2:]) if has_sums else 0)
        )

    @contextmanager
    def reading(self) -> Iterator[None]:
        self.start()
        try:
            yield
        finally:
            self.stop()
