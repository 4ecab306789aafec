"""The few things that the runtime asks of a device."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

Submit = Callable[[Callable[..., Any], Sequence[Any], dict[str, Any]], None]
"""Adds a kernel, with its arguments, to the capture under way. It does not run yet."""

Replay = Callable[[], None]


class Device(Protocol):
    where: torch.device
    alignment: int

    def allocate(self, nbytes: int) -> torch.Tensor:
        """Returns a new segment of bytes. It is never called during a capture."""

    def capture(
        self, body: Callable[[Submit], None], generators: Sequence[torch.Generator]
    ) -> Replay:
        """Records what `body` submits. If this raises, nothing ran and the device still works."""

    def order(self, segments: Sequence[torch.Tensor]) -> None:
        """Makes the work that follows wait for all earlier work on the arena."""

    def release(self) -> None:
        """Frees what the device keeps for recordings, all of which are gone."""
