"""One wrapped callable, and what has been learnt about each shape that it was called with."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import torch

from tightfit_graphtree import _torch
from tightfit_graphtree._trace import Trace

if TYPE_CHECKING:
    from tightfit_graphtree._recording import Recording

Boxed = Callable[[list[Any]], Any]
Role = Literal["forward", "backward", "inference"]

_REMEMBERED_SHAPES = 256


class UncapturedWarning(UserWarning):
    """A callable runs as it is, with no replay. Its results are still right."""


@dataclass(eq=False)
class Variant:
    """A callable at one shape key."""

    owner: Hashable = field(default_factory=object)
    calls: int = 0
    objection: str | None = None
    recordings: list["Recording"] = field(default_factory=list)
    recorded: int = 0  # with those that were dropped since
    moves: int = 0  # how often a recording was dropped because a fixed input was gone
    cramped: int = 0  # how often there was no room to record
    copied_out: frozenset[int] = frozenset()  # buffers that callers keep, and so get copies of
    _step_traces: Sequence[Trace] = ()
    _index: int = 0

    @property
    def is_warm(self) -> bool:
        return bool(self._step_traces)

    def forecast(self) -> Sequence[Trace]:
        """Its latest warm-up, and those that came after it in the same step."""
        return self._step_traces[self._index :]

    def warmed(self, step_traces: list[Trace]) -> None:
        """Takes the last of `step_traces`, a list that grows until its step ends, as its own."""
        if self._step_traces is not step_traces:
            self._step_traces, self._index = step_traces, len(step_traces) - 1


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
        self.variants: dict[Hashable, Variant] = {}
        self._warned: set[str] = set()

    def variant(self, key: Hashable) -> Variant:
        variant = self.variants.get(key)
        if variant is None:
            unrecorded = [key for key, each in self.variants.items() if not each.recorded]
            if len(unrecorded) >= _REMEMBERED_SHAPES:
                del self.variants[unrecorded[0]]
            variant = self.variants[key] = Variant()
        variant.calls += 1
        return variant

    def recorded_shapes(self) -> int:
        return sum(bool(variant.recorded) for variant in self.variants.values())

    def warn(self, reason: str) -> None:
        if reason not in self._warned:
            self._warned.add(reason)
            message = f"{self.name} runs uncaptured because {reason}."
            warnings.warn(message, UncapturedWarning, stacklevel=2)


def _allocate(
    shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """Goes through the dispatcher, where a warm-up notes the buffer and a capture places it."""
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    return torch.empty_strided(shape, stride, dtype=dtype, device=device)
