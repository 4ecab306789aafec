"""The interface that the two kinds of offload space share."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch

from tightfit_graph._offload.space import Space

Wait = Callable[[], object]
"""Makes the caller's later work wait for one copy. Until called, it keeps the tensor alive."""


class Memory(ABC):
    """An offload space. Copies run in order, so a freed address can be reused at once."""

    def __init__(self) -> None:
        self.space = Space()

    @abstractmethod
    def copy(self, tensor: torch.Tensor, parts: list[range], *, out: bool, limit: int) -> Wait:
        """Starts copying a dense tensor's bytes to `parts` if `out`, or else from them."""

    @staticmethod
    @abstractmethod
    def speed(device: torch.device) -> float:
        """Times a copy, and returns its bytes per second."""
