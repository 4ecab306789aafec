"""The memory of gradient hooks on parameters."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from tightfit_step import _torch
from tightfit_step._observe.meter import NUMBERS, Meter


def copying_bytes(leaf: torch.Tensor) -> int:
    """Returns what the hooks of a leaf take if each copies the gradient once."""
    return len(_torch.gradient_hooks(leaf) or ()) * (_torch.local_bytes(leaf) + NUMBERS)


class Hooks:
    """The memory of each hook: one copy of its gradient, until its first run has been measured."""

    def __init__(self) -> None:
        self._bytes: dict[int, int] = {}
        """By the hook's key, which torch never gives out twice."""
        self._unmeasured = weakref.WeakSet[_Measured]()

    def bytes(self, leaves: Iterable[torch.Tensor]) -> int:
        """Returns the most that the hooks of any one leaf take."""
        known, most = self._bytes, 0
        for leaf in leaves:
            hooks = _torch.gradient_hooks(leaf)
            for key, hook in list(hooks.items()):
                if key not in known and not isinstance(hook, _Measured):
                    hooks[key] = _Measured(hook, hooks, key, self._note)
                    self._unmeasured.add(hooks[key])
                known.setdefault(key, _torch.local_bytes(leaf) + NUMBERS)
            most = max(most, sum(self._bytes[key] for key in hooks))
        return most

    def restore(self) -> None:
        """Puts back the script's own hooks where they have not run yet."""
        for each in list(self._unmeasured):
            each.restore()

    def _note(self, key: int, size: int) -> None:
        self._bytes[key] = size


class _Measured:
    """Stands in for a hook in its first run."""

    def __init__(
        self, hook: Any, hooks: dict[int, Any], key: int, note: Callable[[int, int], None]
    ) -> None:
        self._hook, self._hooks, self._key, self._note = hook, hooks, key, note

    def restore(self) -> None:
        if self._hooks.get(self._key) is self:
            self._hooks[self._key] = self._hook

    def __call__(self, gradient: Any) -> Any:
        self.restore()
        meter = Meter()
        with meter.reading():
            result = self._hook(gradient)
        self._note(self._key, meter.peak + NUMBERS if meter.peak else 0)
        return result
