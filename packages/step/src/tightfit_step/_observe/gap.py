"""Measures the modules that run between a step's forward and its backward: a reference model's.

Their memory comes on top of all that the forward has saved.
"""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch.nn.modules import module as every_module

from tightfit_step import _torch
from tightfit_step._observe.meter import Meter

OPEN_GAPS = weakref.WeakSet["Gap"]()
"""The gaps whose hooks are installed. Any model's compiled call must pause them all."""


class Gap:
    """While it is open, global hooks run every module under its meter."""

    def __init__(self) -> None:
        self.meter = Meter()
        self._undo: list[Callable[[], None]] = []
        self._is_over = False
        self._depth, self._thread = 0, threading.get_ident()

    @property
    def is_open(self) -> bool:
        return bool(self._undo)

    def open(self) -> None:
        if not self._is_over:
            self._undo = [
                every_module.register_module_forward_pre_hook(self._enter).remove,
                every_module.register_module_forward_hook(self._leave, always_call=True).remove,
                _torch.silence_global_hooks(),
            ]
            OPEN_GAPS.add(self)

    def close(self) -> None:
        self._is_over = True
        self._unhook()

    @contextmanager
    def paused(self, is_measured: bool) -> Iterator[None]:
        """Runs a compiled call without the hooks, for which Dynamo would compile it again."""
        self._unhook()
        if is_measured:
            self._enter()
        try:
            yield
        finally:
            self._leave()
            self.open()

    def _unhook(self) -> None:
        OPEN_GAPS.discard(self)
        while self._undo:
            self._undo.pop()()
        if self._depth and threading.get_ident() == self._thread:  # Its last hook will not come.
            self._depth = 0
            self.meter.stop()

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
