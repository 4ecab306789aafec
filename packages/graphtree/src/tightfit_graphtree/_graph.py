"""One wrapped callable, and how much of it a warm-up can see."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch

from tightfit_graphtree import _torch

Boxed = Callable[[list[Any]], Any]
Role = Literal["forward", "backward", "inference"]


class UncapturedWarning(UserWarning):
    """Warns that a callable runs directly, with no replay. Its results are still right."""


class Graph:
    def __init__(self, function: Boxed, name: str, role: Role, opaque: bool | None) -> None:
        self.function, self.name, self.role = function, name, role
        self.is_placed = hasattr(function, "with_allocator") and not opaque
        self.mutated_inputs = frozenset[int](getattr(function, "mutated_inputs", ()))
        self.opaque = opaque
        self.visible = function
        """The same computation, with as much of it as possible shown to an `Interceptor`."""
        if self.is_placed:
            placed = function.with_allocator(_allocate)  # type: ignore[attr-defined]
            if hasattr(placed, "with_launcher"):
                placed, self.opaque = placed.with_launcher(_torch.launch), False
            self.visible = placed
        self._warned: set[str] = set()

    def warn(self, reason: str) -> None:
        if reason not in self._warned:
            self._warned.add(reason)
            message = f"{self.name} runs uncaptured because {reason}."
            warnings.warn(message, UncapturedWarning, stacklevel=2)


def _allocate(
    shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """Allocates through the dispatcher, so a warm-up records the buffer and a capture places it."""
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    return torch.empty_strided(shape, stride, dtype=dtype, device=device)
