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

from tightfit_graph import is_away
from tightfit_remat import Footprint
from tightfit_step import _torch
from tightfit_step._backward.in_backward.handle import owner_of
from tightfit_step._backward.in_backward.updates import parameters_of
from tightfit_step._device.allocator import held_bytes
from tightfit_step._divide.advice import Batch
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
        self.has_away = False
        """True if some weights are offloaded. An update then takes only the memory that is free."""
        self._arena, self._storages, self._optimizers = arena, LiveStorages(), Optimizers()
        self._lasting = WeakIdKeyDictionary()
        self._model: Callable[[], torch.nn.Module | None] = lambda: None
        self._needs: Needs | None = None
        self._allocated: int | None = None
        self._unseen = 0
        self._arguments: dict[weakref.ref[torch.UntypedStorage], tuple[torch.device, int]] = {}
        self.batch = Batch()
        """The shape of the latest call's arguments."""
        self.argument_bytes = 0

    def note_model(self, model: torch.nn.Module) -> None:
        self._model = weakref.ref(model)

    def note_moved(self, has_away: bool) -> None:
        """Counts the weights anew, since some have left the device or come to it."""
        self.has_away = has_away
        self.note_inputs((), ())
        self._optimizers.forget_needs()
        if self.is_card:
            self.read_card()

    def note_whole_model(self) -> None:
        """Counts the model's parameters, though no graph may have read them."""
        if (model := self._model()) is not None:
            self.note_inputs(list(model.parameters()), ())

    def owns(self, leaves: Iterable[torch.Tensor]) -> bool:
        """True if any of these is a parameter of the model."""
        model = self._model()
        return model is not None and not set(map(id, model.parameters())).isdisjoint(
            map(id, leaves)
        )

    def note_inputs(self, inputs: Sequence[Any], lasting: Iterable[Any]) -> None:
        """Takes in a graph's inputs, and those of them that outlast the step."""
        model = self._model()
        self.parameters.note(at_rest(inputs, model))
        self.engines.note_ddp(model)
        own = [*model.parameters(), *model.buffers()] if model is not None else []
        lasting = (x for x in lasting if not self._is_argument(x))
        tensors = [x for x in at_rest([*own, *lasting]) if isinstance(x, torch.Tensor)]
        self._lasting.update((tensor, None) for tensor in tensors)
        for owner in {*filter(None, map(owner_of, tensors))}:
            self._optimizers.add(owner.optimizer)
        self._recount()
        cards = {self.device, *(x.device for x in inputs if isinstance(x, torch.Tensor))} - {_CPU}
        sizes = self._storages.bytes()
        self.device = max(cards, key=lambda card: sizes["parameters", card], default=_CPU)
        self.is_card = self.device.type == "cuda" and not any(map(_torch.is_fake, tensors))

    def note_arguments(self, values: object) -> None:
        """Counts a call's arguments until the next call, and of a view only its own elements.

        What else the script holds, such as the rest of a data set in memory, is not the job's.
        """
        found, most, size = self._arguments, 0, 0
        found.clear()
        self.batch = Batch()
        for each in _torch.dense_parts(values, but=torch.nn.Parameter):
            size += each.nbytes
            if (storage := each.untyped_storage()) not in self._storages:
                _, so_far = found.get(key := weakref.ref(storage), (None, 0))
                found[key] = each.device, min(so_far + each.nbytes, storage.nbytes())
            if each.dim() and each.numel() > most:
                has_tokens = each.dim() == 2 and not each.is_floating_point()
                self.batch = Batch(each.shape[0], each.shape[1] if has_tokens else None)
                most = each.numel()
        self.argument_bytes = size
        self.engines.read(self.parameters)

    def note_results(self, values: object) -> list[torch.Tensor]:
        """Counts a call's results for as long as the script holds them, and returns those."""
        parts = _torch.dense_parts(values, but=torch.nn.Parameter)
        made = [x for x in parts if weakref.ref(x.untyped_storage()) not in self._arguments]
        self._storages.add("batch", made)
        return made

    def note_outside(self, weights: list[torch.Tensor], saved: list[torch.Tensor]) -> list[Any]:
        """Counts the weights of code outside the model. Returns the `saved` that are new."""
        self._storages.add("parameters", _here(weights))
        here = (each for each in saved if each.device == self.device and not is_away(each))
        return [
            x for x in here if not (x.untyped_storage() in self._storages or self._is_argument(x))
        ]

    def batch_bytes(self) -> int:
        """Returns the bytes of the arguments and results that the script holds."""
        size = self._storages.bytes().get(("batch", self.device), 0)
        for key, (device, own) in self._arguments.items():
            size += own if device == self.device and key() is not None else 0
        return size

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

    def measure_update(self, optimizer: Optimizer) -> Callable[[], object] | None:
        """Starts to measure an update that could not be foreseen. Returns what stops that."""
        return self._optimizers.measure(optimizer)

    def note_update(self, optimizer: Optimizer) -> bool:
        """Counts the state that any optimizer has just made. Returns True if it was measured."""
        if meter := self._optimizers.end_measuring(optimizer, self.device):
            self._storages.add_living("state", meter.storages)
            self._needs = None
        if self.note_optimizer(optimizer):
            self._storages.add("state", self._optimizers.tensors())
        elif self.is_card and not self._optimizers.has_stepped:
            self._optimizers.has_stepped = True  # It may update copies, and the card tells all.
            self._recount()
        return meter is not None

    def read_card(self) -> None:
        """Asks the allocator. Call it between steps, when the card holds no activation."""
        self._allocated = held_bytes(self.device)

    def note_libraries(self, size: int) -> None:
        """Counts what CUDA's libraries have just taken for good, before a graph is planned."""
        if self._allocated is not None:
            self._allocated += size
        elif self.is_card:
            self.read_card()

    def read(self, waiting: tuple[GraphCall, ...] = (), latest: int = 0) -> Reading:
        """Returns what the job holds now.

        The `waiting` forwards still hold what they saved. One step holds `latest` bytes.
        """
        sizes, device = self._storages.bytes(), self.device
        if self._storages.lost - {"batch"}:  # New memory may have taken its place.
            self._recount()
        trained = self.parameters.trained_count
        use, gradients, existing = self.parameters.read()
        if self.engines.holds_gradients:
            use, existing = use._replace(adds=True), gradients
        if trained != self.parameters.trained_count:
            self._needs = None
        needs = self._needs = self._needs or self._optimizers.needs(self.parameters.trained, device)
        parameters, buffers = (
            sizes.get(("parameters", device), 0),
            sizes.get(("buffers", device), 0),
        )
        batch, state = self.batch_bytes(), sizes.get(("state", device), 0)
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
            update=needs.temporaries * (not self.has_away),
        )
        return Reading(footprint, use, waiting, min(saved, latest))

    def existing_bytes(self) -> int:
        """Returns what the device holds for the job now, without what is yet to come."""
        sizes = self._storages.bytes().items()
        held = sum(size for (what, at), size in sizes if at == self.device and what != "batch")
        return self._allocated or held + self.batch_bytes() + self.parameters.read()[2]

    def _is_argument(self, value: Any) -> bool:
        parts = _torch.dense_parts(value)
        return any(weakref.ref(each.untyped_storage()) in self._arguments for each in parts)

    def _recount(self) -> None:
        self._storages.bytes()
        self._storages.lost.clear()
        weights = [x for x in self._lasting if isinstance(x, torch.nn.Parameter) or x.requires_grad]
        self._storages.add("parameters", _here(weights))
        self._storages.add("buffers", _here(list(self._lasting)))
        self._storages.add("state", self._optimizers.tensors())
        self._needs = None


def _here(tensors: object) -> list[torch.Tensor]:
    return [each for each in _torch.dense_parts(tensors) if not is_away(each)]
