"""Measures the modules that run between a step's forward and its backward: a reference model's.

Their memory comes on top of all that the forward has saved.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.modules import module as every_module

from tightfit_step._observe.meter import Meter


class Gap:
    """While it is open, global hooks run every module under its meter."""

    def __init__(self) -> None:
        self.meter = Meter()
        self._hooks: list[Any] = []
        self._depth, self._thread = 0, threading.get_ident()

    @property
    def is_open(self) -> bool:
        return bool(self._hooks)

    def open(self) -> None:
        self._hooks = [
            every_module.register_module_forward_pre_hook(self._enter),
            every_module.register_module_forward_hook(self._leave, always_call=True),
        ]

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        if self._depth and threading.get_ident() == self._thread:  # Its last hook will not come.
            self._depth = 0
            self.meter.stop()

    @contextmanager
    def own_call(self) -> Iterator[None]:
        """Measures a compiled call without the hooks, for which Dynamo would compile it again."""
        self.close()
        self._enter()
        try:
            yield
        finally:
            self._leave()
            self.open()

    def note(self, peak: int) -> None:
        """Counts the peak of a compiled graph, whose buffers the meter does not see."""
        if self._depth:
            self.meter.peak = max(self.meter.peak, self.meter.live + peak)

    def _enter(self, *_: object) -> None:
        if not torch.compiler.is_compiling() and threading.get_ident() == self._thread:
            self._depth += 1
            if self._depth == 1:
                self.meter.start()

    def _leave(self, *_: object) -> None:
        if not torch.compiler.is_compiling() and threading.get_ident() == self._thread:
            if self._depth == 1:
                self.meter.stop()
            self._depth = max(self._depth - 1, 0)
