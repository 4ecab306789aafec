"""The plain Python state of a block, which a checkpoint's second run must see as the first did."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_SCALARS = bool, int, float, str, type(None)


class Attributes:
    """A snapshot of flags, numbers and flat containers of those, such as the active adapters."""

    def __init__(self, block: torch.nn.Module) -> None:
        self._earlier = [
            (own, name, copy.copy(value))
            for own in map(vars, block.modules())
            for name, value in own.items()
            if _is_plain(value)
        ]

    @contextmanager
    def restored(self) -> Iterator[None]:
        now = [(own, name, own.get(name)) for own, name, _ in self._earlier]
        for own, name, earlier in self._earlier:
            own[name] = copy.copy(earlier)
        try:
            yield
        finally:
            for own, name, value in now:
                own[name] = value


def _is_plain(value: Any) -> bool:
    if type(value) in (list, set, dict):
        items = value.values() if isinstance(value, dict) else value
        return bool(value) and all(isinstance(each, _SCALARS) for each in items)
    return isinstance(value, _SCALARS)
