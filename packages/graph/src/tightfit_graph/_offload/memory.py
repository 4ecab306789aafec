"""What the two kinds of host memory have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch

from tightfit_graph._offload.space import Space

Wait = Callable[[], object]
"""Has the caller's later work wait for one copy. Until then it keeps the copy's tensor alive."""


class Memory(ABC):
    """Copies run in the order of their starts. So addresses may be handed out again at once."""

    def __init__(self) -> None:
        self.space = Space()

    @abstractmethod
    def copy(self, tensor: torch.Tensor, parts: list[range], *, out: bool, limit: int) -> Wait:
        """Starts to copy a dense tensor's bytes `out` to those parts, or in from them."""

    @staticmethod
    @abstractmethod
    def speed(device: torch.device) -> float:
        """Bytes in a second, timed once."""
