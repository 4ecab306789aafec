"""What a step's device holds beside the budget, as far as the graphs' inputs show it."""

from collections.abc import Sequence
from typing import Any

import torch

from tightfit_step import _torch
from tightfit_step._allocator import Allocator
from tightfit_step._engines import Engines
from tightfit_step._parameters import Parameters


class Beside:
    def __init__(self) -> None:
        self._parameters, self._engines = Parameters(), Engines()
        self._cards: set[torch.device] = set()
        self.is_settled = False
        """Whether a graph that has run before can show nothing new."""

    def begin_step(self) -> None:
        self._engines.begin_step()
        self.is_settled = not self._engines.is_watching

    def note(self, inputs: Sequence[Any], is_new: bool) -> None:
        """Before each forward. `is_new` in the first step, and in the first call of a graph."""
        self._engines.note(inputs)
        if is_new:
            self._parameters.note(inputs)
            tensors = (x for x in inputs if isinstance(x, torch.Tensor) and x.is_cuda)
            self._cards |= {x.device for x in tensors if not _torch.is_fake(x)}

    def figures(self) -> dict[str, Any]:
        """Under the names that a report has for them."""
        figures: dict[str, Any] = {
            "engine_bytes": self._engines.bytes,
            "parameter_bytes": self._parameters.bytes,
            "trained_bytes": self._parameters.trained_bytes,
        }
        if card := max(self._cards, key=torch.cuda.max_memory_reserved, default=None):
            figures["allocator"] = str(Allocator.current())
            figures["allocated_bytes"] = torch.cuda.max_memory_allocated(card)
            figures["reserved_bytes"] = torch.cuda.max_memory_reserved(card)
        return figures
