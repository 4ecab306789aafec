"""What one call of a link keeps for backward. Until the step's forward ends, it can be let go."""

import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from tightfit_chain import _torch
from tightfit_chain._saved.boxes import Box, View, check_version
from tightfit_graph import Tape
from tightfit_step import saved_slots


class Forward:
    """A call of a compiled graph that can be made again. No code of the user's runs in it.

    `boxes` hold the inputs that the step has made, by position. `exposed` are the positions of
    those other inputs that the script may change before backward. `readying` brings back its
    weights, where an engine would do that only for its own backward.
    """

    def __init__(
        self,
        run: Callable[..., Sequence[Any]],
        inputs: Sequence[Any],
        boxes: Mapping[int, Box],
        exposed: Collection[int],
        readying: Sequence[Callable[[], None]] = (),
    ) -> None:
        self._run, self._exposed, self._readying, self.tape = run, exposed, readying, Tape()
        self._inputs: list[Any] = [
            View.of(boxes[i], x) if i in boxes else x for i, x in enumerate(inputs)
        ]
        self._trained = [i for i in boxes if inputs[i].requires_grad]
        tensors = ((i, x) for i, x in enumerate(self._inputs) if isinstance(x, torch.Tensor))
        self._versions = {i: _torch.version(x) for i, x in tensors}

    @property
    def is_intact(self) -> bool:
        return all(_torch.version(self._inputs[i]) == n for i, n in self._versions.items())

    @property
    def kept_bytes(self) -> int:
        """What it holds if its saved tensors are let go: snapshots, and the generator's states."""
        return sum(x.nbytes for x in (*self.tape.states, *(self._inputs[i] for i in self._exposed)))

    def before_write(self, storage: int) -> None:
        """Takes its snapshots before an exposed input changes, which may leave no version."""
        given = (self._inputs[i] for i in self._exposed if _torch.is_dense(self._inputs[i]))
        if storage in map(_torch.storage_id, given) and self.is_intact:
            self.secure()

    def secure(self) -> None:
        """Takes snapshots of the exposed inputs."""
        for i in self._exposed:
            check_version(given := self._inputs[i], self._versions.pop(i))
            self._inputs[i] = _torch.clone_with_strides(given.detach()).requires_grad_(
                given.requires_grad
            )
        self._exposed = ()

    def again(self, save: Callable[[torch.Tensor], None]) -> Sequence[Any]:
        """Returns the outputs. Each tensor that the graph saves is given to `save` instead."""
        for i, version in self._versions.items():
            check_version(self._inputs[i], version)
        inputs = [each.tensor() if isinstance(each, View) else each for each in self._inputs]
        for i in self._trained:
            inputs[i].requires_grad_()
        saving = torch.autograd.graph.saved_tensors_hooks(save, lambda nothing: nothing)
        with torch.enable_grad(), _torch.without_autocast(), saving, self.tape:
            return self._run(*inputs)

    def output(self, position: int) -> torch.Tensor:
        for ready in self._readying:
            ready()
        made: torch.Tensor = self.again(lambda _: None)[position]
        return made


class _Recomputed:
    """The saved tensors of a call, which its forward makes again when backward asks for one."""

    def __init__(self, forward: Forward, places: Collection[int]) -> None:
        self._forward, self._places = forward, places
        self._tensors: dict[int, torch.Tensor] = {}

    def take(self, place: int) -> torch.Tensor:
        if place not in self._tensors:
            saved: list[torch.Tensor] = []
            self._forward.again(lambda tensor: saved.append(tensor.detach()))
            self._tensors = {i: saved[i] for i in self._places}
            saved.clear()  # The hook outlives this call.
        return self._tensors.pop(place)


class Hold:
    """One call's inputs and saved tensors. `carried` are the boxes that it needed first."""

    def __init__(self, carried: list[Box], inputs: Sequence[Any]) -> None:
        self.carried = carried
        self.forward: Forward | None = None
        self.node: Callable[[], Any] = lambda: None
        self.outputs = set[int]()
        """The memory of its outputs, as they were when it returned."""
        self._unchanged = weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[int, int]]()
        """The position and the version of each output that nothing is known to have written."""
        self.given = {_torch.storage_id(each) for each in inputs if _torch.is_dense(each)}
        """The memory of its inputs."""
        self.needed = set[int]()
        """The memory that its backward frees, other than through a box."""
        self.saved = 0
        """The bytes that its autograd node holds, apart from inputs and outputs."""
        self._own: list[int] = []
        """The places among its node's saved tensors of those that are not inputs."""
        self._away: list[Box] = []
        self._read_later: dict[Box, Callable[[], Any]] = {}

    def note_outputs(self, outputs: Mapping[int, torch.Tensor]) -> None:
        """Takes in the new tensors among its results, by position."""
        self.outputs = set(map(_torch.storage_id, outputs.values()))
        self._unchanged.update(
            {x.untyped_storage(): (i, _torch.version(x)) for i, x in outputs.items()}
        )

    def note_write(self, tensor: torch.Tensor) -> None:
        self._unchanged.pop(tensor.untyped_storage(), None)

    def source_of(self, tensor: torch.Tensor) -> int | None:
        """Returns the position of the output that a tensor lies in, if a rerun would give it."""
        position, version = self._unchanged.get(tensor.untyped_storage(), (None, None))
        return position if version == _torch.version(tensor) else None

    def take_over(self, node: Any, boxes: Mapping[int, Box]) -> None:
        """Has the node hold boxes in place of the inputs. `boxes` are by the memory's address."""
        self.node = weakref.ref(node)
        sizes = {}
        for place, slot in enumerate(saved_slots(node)):
            if not _torch.is_dense(tensor := slot.data):
                continue
            if (storage := _torch.storage_id(tensor)) in boxes:
                slot.register_hooks(partial(View.of, boxes[storage]), View.tensor)
            elif storage not in self.given:
                self._own.append(place)
                sizes[storage] = tensor.untyped_storage().nbytes() * (storage not in self.outputs)
        self.saved = sum(sizes.values())
        self.needed.update(sizes)

    def hand_over(self, box: Box, storage: int) -> bool:
        """Has the node hold the next link's box in place of an output. False if it saved none."""
        slots = [(i, x) for i, x in self._slots() if _torch.is_dense(x.data)]
        own = {i: slot for i, slot in slots if _torch.storage_id(slot.data) == storage}
        for slot in own.values():
            slot.register_hooks(partial(View.of, box), View.tensor)
        self._own = [place for place in self._own if place not in own]
        return bool(own)

    def share(self, box: Box, previous: "Hold") -> None:
        """Notes that the previous link's backward reads one of its boxes too."""
        self._read_later[box] = previous.node

    def recompute(self) -> None:
        """Frees the saved tensors. Backward runs the whole forward again."""
        assert self.forward is not None
        self.forward.secure()
        again = _Recomputed(self.forward, self._own)
        for place, slot in self._slots():
            slot.register_hooks(partial(_nothing_of, again, place), _recomputed)

    def park(self, limit: int) -> None:
        """Starts sending the saved tensors to the host."""
        boxes: dict[int, Box] = {}
        for _, slot in self._slots():
            if (storage := _torch.storage_id(slot.data)) not in self.outputs:
                boxes[storage] = boxes.get(storage) or Box(slot.data)
                slot.register_hooks(partial(View.of, boxes[storage]), View.tensor)
        self._send(list(boxes.values()), limit)

    def park_input(self, limit: int) -> None:
        self._send(self.carried, limit)

    def drop_input(self, previous: "Hold", positions: Sequence[int]) -> None:
        """Frees the input. Backward makes it again from the previous link's, at these positions."""
        assert previous.forward is not None
        previous.forward.secure()
        for box, position in zip(self.carried, positions, strict=True):
            box.drop(partial(previous.forward.output, position))
        self._release_after_backward(self.carried)

    def finish_sending(self) -> None:
        for box in self._away:
            box.release()

    def fetch_during(self, later: "Hold") -> None:
        """Has what is parked come back while a later link's backward runs."""
        if self._away and (node := later.node()):
            node.register_prehook(partial(_tell, Box.prefetch, list(map(weakref.ref, self._away))))

    def _send(self, boxes: list[Box], limit: int) -> None:
        for box in boxes:
            box.park(limit)
        self._away += boxes
        self._release_after_backward(boxes)

    def _release_after_backward(self, boxes: list[Box]) -> None:
        """Under `retain_graph` the boxes outlive the backward, and must not stay full."""
        for box in boxes:
            if node := self._read_later.get(box, self.node)():
                node.register_hook(partial(_tell, Box.release, [weakref.ref(box)]))

    def _slots(self) -> list[tuple[int, Any]]:
        slots = list(saved_slots(node)) if (node := self.node()) else []
        return [(place, slots[place]) for place in self._own if slots]


def _nothing_of(again: _Recomputed, place: int, _: torch.Tensor) -> tuple[_Recomputed, int]:
    return again, place


def _recomputed(packed: tuple[_Recomputed, int]) -> torch.Tensor:
    return packed[0].take(packed[1])


def _tell(method: Callable[[Box], None], boxes: list[weakref.ref[Box]], *_: object) -> None:
    for box in filter(None, (each() for each in boxes)):
        method(box)
