"""Reads off the autograd graph what uncompiled code between the graphs holds.

A graph that some other backend compiled counts as uncompiled. Temporaries are estimated and, in a
step that is measured, also read off a `Meter`.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from tightfit_step import _torch
from tightfit_step._divide.trace import Stretch
from tightfit_step._observe.gap import Gap
from tightfit_step._observe.meter import Meter


class Walker:
    """Walks one step's autograd graph, and counts each node and storage once. It holds neither."""

    def __init__(self, arguments: object) -> None:
        self._forward: Meter | None = None
        self._start = 0
        self.earlier: Sequence[Stretch] = ()
        """What earlier steps have measured on the same path."""
        self.gap: Gap | None = None
        self.growth = 1.0
        """The largest `growth` of any graph so far."""
        self._forward_peaks: list[int] = []
        self._backward: list[Meter] = []
        self.on_backward: Callable[[], None] = lambda: None
        """Called when a backward that was measured has ended."""
        self.leaves: set[int] = set()
        """The ids of the leaves that have been read so far."""
        self._nodes: set[int] = set()
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.exclude(arguments)

    def measure(self, forward: Meter, passed: int = 0) -> None:
        """Takes the meter that reads the forward from now on. Some stretches may have `passed`."""
        self._forward = forward
        self._forward_peaks, self._backward = [0] * passed, [Meter() for _ in range(passed)]

    def exclude(self, values: object) -> None:
        """Marks tensors that are counted elsewhere, or that were there before the step."""
        self._storages.update(tensor.untyped_storage() for tensor in _torch.plain_tensors(values))

    def reach(self, values: object) -> Stretch:
        """Returns the uncompiled code that made these values, and has not been counted yet."""
        tensors = _torch.plain_tensors(values)
        pending = [tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None]
        kept = [tensor for tensor in tensors if tensor.grad_fn is not None]
        largest, meter = 0, Meter() if self._forward else None
        leaves = set()
        while pending:
            node = pending.pop()
            if hasattr(node, "variable"):
                leaves.add(node.variable)
            elif not _torch.is_planned(node) and _torch.node_id(node) not in self._nodes:
                self._nodes.add(_torch.node_id(node))
                kept += _torch.plain_tensors(list(_torch.saved_tensors(node)))
                if meter:
                    self._measure(node, meter)
                largest = max(largest, _torch.incoming_bytes(node))
                pending += [parent for parent, _ in node.next_functions if parent is not None]
        gradients = sum(_torch.local_bytes(leaf) for leaf in leaves)
        self.exclude(list(leaves))
        self.leaves.update(map(id, leaves))
        held = self._new([tensor for tensor in kept if tensor.dtype != torch.uint8])
        opaque = self._new([tensor for tensor in kept if tensor.dtype == torch.uint8])
        constants = self._new([tensor for tensor in tensors if not tensor.requires_grad])
        scratch = 3 * max(largest, *held, 0) + gradients
        if opaque:  # A library's own, as an LSTM's. It takes half again, and reordered weights.
            scratch += max(opaque) // 2 + 5 * gradients // 2
        if self._forward and meter:
            self._forward_peaks.append(self._forward.peak - self._start - sum(held + opaque))
            self._start = self._forward.peak = self._forward.live
            self._backward.append(meter)
        return Stretch(sum(held + opaque), scratch, gradients, sum(constants), self.growth)

    def measured(self, stretches: Sequence[Stretch]) -> tuple[Stretch, ...]:
        """Returns another step's stretches, with this step's temporaries where those took more."""
        found = []
        peaks = zip(self._forward_peaks, self._backward, self.earlier or stretches, strict=True)
        for each, (forward, backward, earlier) in zip(stretches, peaks, strict=True):
            seen = replace(each, scratch=max(forward, backward.peak), growth=self.growth)
            most = max(each, seen, earlier, key=lambda stretch: stretch.scratch)
            gap = earlier.gap * earlier.growth / most.growth
            if self.gap and each is stretches[-1]:
                gap = max(gap, self.gap.meter.peak * self.growth / most.growth)
            found.append(replace(each, scratch=most.scratch, growth=most.growth, gap=int(gap)))
        return tuple(found)

    def _measure(self, node: Any, meter: Meter) -> None:
        def before(_: object) -> None:
            self._close_gap()
            if not meter.peak:
                _torch.after_backward(lambda: self.on_backward())
            meter.start()

        def after(*_: object) -> None:
            meter.stop()

        node.register_prehook(before)
        node.register_hook(after)
        weakref.finalize(before, self._close_gap)  # The backward may never come.

    def _close_gap(self) -> None:
        if self.gap:
            self.gap.close()

    def _new(self, tensors: list[torch.Tensor]) -> list[int]:
        """Returns the sizes of the storages that have not been counted yet."""
        storages = {t.untyped_storage() for t in tensors if not isinstance(t, torch.nn.Parameter)}
        sizes = [storage.nbytes() for storage in storages if storage not in self._storages]
        self._storages.update(storages)
        return sizes
