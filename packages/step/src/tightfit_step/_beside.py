"""Keeps track of what a step's device holds beside the step.

A card's allocator tells all of it. On the CPU it is what can be reached from the model, the
optimizers, the graphs' inputs and the step's arguments and results.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from tightfit_step import _torch
from tightfit_step._allocator import Allocator, held_bytes
from tightfit_step._engines import Engines, at_rest
from tightfit_step._footprint import Footprint
from tightfit_step._holdings import Holdings
from tightfit_step._in_backward import owner_of, parameters_of
from tightfit_step._optimizers import Needs, Optimizers
from tightfit_step._parameters import Parameters

_CPU = torch.device("cpu")


class Beside:
    """`arena` tells what a runtime holds for the step between steps."""

    def __init__(self, arena: Callable[[], int] | None = None) -> None:
        self.parameters, self.engines, self.optimizers = Parameters(), Engines(), Optimizers()
        self.device = _CPU
        """The one that holds most of the parameters and buffers."""
        self.is_card = False
        self._arena, self._holdings = arena, Holdings()
        self._lasting = WeakIdKeyDictionary()
        self._model: Callable[[], torch.nn.Module | None] = lambda: None
        self._needs: Needs | None = None
        self._allocated: int | None = None
        self._unseen = 0

    def adopt(self, model: object) -> None:
        if isinstance(model, torch.nn.Module):
            self._model = weakref.ref(model)

    def note(self, inputs: Sequence[Any], lasting: Iterable[Any]) -> None:
        """A graph's inputs, and those of them that outlast the step."""
        self.parameters.note(at_rest(inputs))
        model = self._model()
        own = [*model.parameters(), *model.buffers()] if model is not None else []
        tensors = [x for x in at_rest([*own, *lasting]) if isinstance(x, torch.Tensor)]
        self._lasting.update((tensor, None) for tensor in tensors)
        for owner in {*filter(None, map(owner_of, tensors))}:
            self.optimizers.add(owner.optimizer)
        self.recount()
        cards = {x.device for x in inputs if isinstance(x, torch.Tensor)} - {_CPU}
        sizes = self._holdings.bytes
        cards |= {self.device} - {_CPU}
        self.device = max(cards, key=lambda card: sizes["parameters", card], default=_CPU)
        is_real = not any(map(_torch.is_fake, tensors))
        self.is_card = self.device.type == "cuda" and is_real

    def note_optimizer(self, optimizer: Optimizer) -> bool:
        """Whether it is one of this job's, as it is if it updates anything that the job holds."""
        if optimizer not in self.optimizers:
            own = parameters_of(optimizer)
            if not any(each in self._lasting for each in own):
                return False
            self.optimizers.add(optimizer)
            self._lasting.update((each, None) for each in own)
            self.parameters.note(each for each in own if each.grad is not None)
            self.recount()
        return True

    def note_passing(self, values: object) -> None:
        self._holdings.add("batch", _torch.tree_leaves(values))

    def note_state(self) -> None:
        self._holdings.add("state", self.optimizers.tensors())

    def recount(self) -> None:
        self._holdings.lost.clear()
        weights = [x for x in self._lasting if isinstance(x, torch.nn.Parameter) or x.requires_grad]
        self._holdings.add("parameters", weights)
        self._holdings.add("buffers", list(self._lasting))
        self.note_state()
        self._needs = None

    def read_card(self, anew: bool, more: int = 0) -> None:
        """Call it between steps or before the first graph, when the card holds no activation."""
        if self.is_card and (anew or self._allocated is None):
            self._allocated = held_bytes(self.device)
        elif self._allocated is not None:
            self._allocated += more

    def footprint(self, pending: int = 0) -> Footprint:
        if self._holdings.lost - {"batch"}:
            self.recount()
        needs = self._needs = self._needs or self.optimizers.needs(
            self.parameters.trained, self.device
        )
        kinds = "parameters", "buffers", "batch", "state"
        held = {kind: self._holdings.bytes[kind, self.device] for kind in kinds}
        fate, gradients, existing = self.parameters.read()
        other = pending + self.engines.bytes
        if self._allocated is not None:
            arena = self._arena() if self._arena else 0
            unseen = self._allocated - sum(held.values()) - existing - arena - pending
            # Gradients may lie in the arena, and have then been taken off twice.
            self._unseen = max(unseen, self._unseen if arena and existing else 0)
            other += max(self._unseen - self.engines.lasting, 0)
        return Footprint(
            **held | {"state": max(held["state"], needs.state)},
            other=other,
            optimizer=needs.name,
            assumed_state=needs.assumed,
            gradients=gradients,
            accumulated=gradients * fate.adds,
            update=needs.temporaries,
        )

    def existing_bytes(self) -> int:
        """What the device holds for the job now, without what is yet to come."""
        held = sum(
            size for (_, where), size in self._holdings.bytes.items() if where == self.device
        )
        return self._allocated or held + self.parameters.read()[2]

    def figures(self) -> dict[str, Any]:
        """Under the names that a report has for them."""
        figures: dict[str, Any] = {
            "engine_bytes": self.engines.bytes,
            "parameter_bytes": self.parameters.bytes,
            "trained_bytes": self.parameters.trained_bytes,
        }
        if self.is_card:
            figures["allocator"] = str(Allocator.current())
            figures["allocated_bytes"] = torch.cuda.max_memory_allocated(self.device)
            figures["reserved_bytes"] = torch.cuda.max_memory_reserved(self.device)
        return figures
