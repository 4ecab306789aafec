"""Reads what a job holds on its device apart from the step's own tensors.

A card's allocator tells all of it. On the CPU it is what can be reached from the model, the
optimizers, the graphs' inputs and the step's arguments and results.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from tightfit_remat import Footprint
from tightfit_step import _torch
from tightfit_step._backward.in_backward.handle import owner_of
from tightfit_step._backward.in_backward.updates import parameters_of
from tightfit_step._device.allocator import held_bytes
from tightfit_step._divide.graph import GraphCall
from tightfit_step._divide.limit import Reading
from tightfit_step._observe.engines import Engines, at_rest
from tightfit_step._observe.optimizers import Needs, Optimizers
from tightfit_step._observe.parameters import Parameters
from tightfit_step._observe.storages import LiveStorages

_CPU = torch.device("cpu")


class JobMemory:
    """Weak references to a job's tensors. `arena` returns what a runtime holds between steps."""

    def __init__(self, arena: Callable[[], int] | None = None) -> None:
        self.parameters, self.engines = Parameters(), Engines()
        self.device = _CPU
        """The device that holds most of the parameters."""
        self.is_card = False
        """True if that is a CUDA device, and the tensors on it are real."""
        self._arena, self._storages, self._optimizers = arena, LiveStorages(), Optimizers()
        self._lasting = WeakIdKeyDictionary()
        self._model: Callable[[], torch.nn.Module | None] = lambda: None
        self._needs: Needs | None = None
        self._allocated: int | None = None
        self._unseen = 0

    def note_model(self, model: torch.nn.Module) -> None:
        self._model = weakref.ref(model)

    def note_inputs(self, inputs: Sequence[Any], lasting: Iterable[Any]) -> None:
        """Takes in a graph's inputs, and those of them that outlast the step."""
        model = self._model()
        self.parameters.note(at_rest(inputs, model))
        own = [*model.parameters(), *model.buffers()] if model is not None else []
        tensors = [x for x in at_rest([*own, *lasting]) if isinstance(x, torch.Tensor)]
        self._lasting.update((tensor, None) for tensor in tensors)
        for owner in {*filter(None, map(owner_of, tensors))}:
            self._optimizers.add(owner.optimizer)
        self._recount()
        cards = {self.device, *(x.device for x in inputs if isinstance(x, torch.Tensor))} - {_CPU}
        sizes = self._storages.bytes()
        self.device = max(cards, key=lambda card: sizes["parameters", card], default=_CPU)
        self.is_card = self.device.type == "cuda" and not any(map(_torch.is_fake, tensors))

    def note_batch(self, values: object) -> None:
        """Counts a step's arguments or results for as long as the script holds them."""
        self._storages.add("batch", _torch.dense_parts(values, but=torch.nn.Parameter))

    def name_optimizer(self, optimizer: Optimizer) -> None:
        self._optimizers.add(optimizer)
        self._recount()

    def knows(self, optimizer: Optimizer) -> bool:
        return optimizer in self._optimizers

    def note_optimizer(self, optimizer: Optimizer) -> bool:
        """Returns True if the optimizer updates a tensor of this job's, and counts it if so."""
        if optimizer not in self._optimizers:
            own = parameters_of(optimizer)
            if not any(each in self._lasting for each in own):
                return False
            self._lasting.update((each, None) for each in own)
            self.parameters.note(each for each in own if each.grad is not None)
            self.name_optimizer(optimizer)
        return True

    def note_update(self, optimizer: Optimizer) -> None:
        """Counts the state that any optimizer of the process has just made."""
        if self.note_optimizer(optimizer):
            self._storages.add("state", self._optimizers.tensors())
        elif self.is_card and not self._optimizers.has_stepped:
            self._optimizers.has_stepped = True  # It may update copies, and the card tells all.
            self._recount()

    def read_card(self) -> None:
        """Asks the allocator. Call it between steps, when the card holds no activation."""
        self._allocated = held_bytes(self.device)

    def note_libraries(self, size: int) -> None:
        """Counts what CUDA's libraries have just taken for good, before a graph is planned."""
        if self._allocated is not None:
            self._allocated += size
        elif self.is_card:
            self.read_card()

    def read(self, waiting: tuple[GraphCall, ...] = ()) -> Reading:
        """Returns what the job holds now. The `waiting` forwards still hold what they saved."""
        sizes, device = self._storages.bytes(), self.device
        if self._storages.lost - {"batch"}:  # New memory may have taken its place.
            self._recount()
        needs = self._needs = self._needs or self._optimizers.needs(self.parameters.trained, device)
        parameters, buffers = (
            sizes.get(("parameters", device), 0),
            sizes.get(("buffers", device), 0),
        )
        batch, state = sizes.get(("batch", device), 0), sizes.get(("state", device), 0)
        use, gradients, existing = self.parameters.read()
        saved = sum(call.graph.plan.held for call in waiting) if waiting else 0
        other = saved + self.engines.bytes
        if self._allocated is not None:
            arena = self._arena() if self._arena else 0
            seen = parameters + buffers + batch + state + existing + arena + saved
            # Gradients may lie in the arena, and have then been taken off twice.
            self._unseen = max(self._allocated - seen, self._unseen if arena and existing else 0)
            other += max(self._unseen - self.engines.lasting, 0)
        footprint = Footprint(
            parameters=parameters,
            buffers=buffers,
            batch=batch,
            other=other,
            optimizer=needs.name,
            state=max(state, needs.state),
            assumed_state=needs.assumed,
            gradients=gradients,
            accumulated=gradients * use.adds,
            update=needs.temporaries,
        )
        return Reading(footprint, use, waiting)

    def existing_bytes(self) -> int:
        """Returns what the device holds for the job now, without what is yet to come."""
        sizes = self._storages.bytes().items()
        held = sum(size for (_, device), size in sizes if device == self.device)
        return self._allocated or held + self.parameters.read()[2]

    def _recount(self) -> None:
        self._storages.bytes()
        self._storages.lost.clear()
        weights = [x for x in self._lasting if isinstance(x, torch.nn.Parameter) or x.requires_grad]
        self._storages.add("parameters", _torch.dense_parts(weights))
        self._storages.add("buffers", _torch.dense_parts(list(self._lasting)))
        self._storages.add("state", self._optimizers.tensors())
        self._needs = None
