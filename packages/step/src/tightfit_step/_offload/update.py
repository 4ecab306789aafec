"""Runs the user's own optimizer on the device, on as many parameters at a time as fit.

While one batch of parameters is updated, the next is on its way in and the last on its way out. A
parameter is the same object throughout: only its data, its gradient and its state are exchanged.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import optim

from tightfit_graph import Wait, is_away
from tightfit_step._backward.in_backward.updates import Updates
from tightfit_step._observe.optimizers import Needs
from tightfit_step._offload.host import SMALLEST, Host, is_large, tensors_of
from tightfit_step._torch.offload import unversioned

_BY_ELEMENT = (
    optim.Adadelta,
    optim.Adagrad,
    optim.Adam,
    optim.Adamax,
    optim.AdamW,
    optim.ASGD,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.Rprop,
    optim.SGD,
)
"""The optimizers that update each element alone, and so can take a weight some rows at a time."""
_LARGEST = 2**28
"""The most bytes in a batch. The first one's way in and the last one's way out are not hidden."""
_AT_ONCE = 3


def least_room(optimizer: optim.Optimizer | None, weight: torch.Tensor, needs: Needs) -> int:
    """Returns the least memory in which a weight that is off the device can be updated."""
    whole = 2 * weight.nbytes + needs.state + needs.temporaries
    return whole * -(-len(weight) // _most_parts(optimizer, weight)) // len(weight)


def _most_parts(optimizer: optim.Optimizer | None, weight: torch.Tensor) -> int:
    if not (optimizer is None or type(optimizer) in _BY_ELEMENT) or not weight.is_contiguous():
        return 1
    return max(min(len(weight), weight.nbytes // SMALLEST), 1)


@dataclass(eq=False)
class _Part:
    """A parameter, or some of its rows."""

    weight: torch.Tensor
    group: int
    gradient: torch.Tensor
    bytes: int
    state: Mapping[str, Any]
    """The parameter's state before the update."""
    rows: slice | None = None
    near: list[torch.Tensor] = field(default_factory=list)
    """Its weight and its gradient on the device."""
    near_state: dict[str, Any] = field(default_factory=dict)

    def of(self, whole: torch.Tensor) -> torch.Tensor:
        is_split = self.rows is not None and whole.shape == self.weight.shape
        return whole[self.rows] if is_split else whole


class Update:
    """One `step()`. The parameters have no `.grad` meanwhile, since `gradients` holds them."""

    def __init__(
        self,
        optimizer: optim.Optimizer,
        gradients: Mapping[torch.Tensor, torch.Tensor],
        needs: Mapping[torch.Tensor, Needs],
        host: Host,
        room: int,
    ) -> None:
        self._optimizer, self._host, self._room = optimizer, host, room
        self._size = min(room // _AT_ONCE, _LARGEST)
        self._parts = [
            part
            for index, group in enumerate(optimizer.param_groups)
            for weight in group["params"]
            if weight in gradients
            for part in self._split(weight, index, gradients[weight], needs[weight])
        ]
        self.updates = Updates(optimizer)
        self.begun = set[torch.Tensor]()
        """The parameters that may have changed."""

    def run(self) -> None:
        batches, arriving, leaving = list(self._batches()), None, list[Wait]()
        sizes = [0, *(sum(each.bytes for each in batch) for batch in batches), 0]
        try:
            for index, batch in enumerate(batches):
                before, own, after = sizes[index : index + 3]
                if before + own + after > self._room:
                    _wait(leaving)
                _wait(self._fetch(batch) if arriving is None else arriving)
                may_fetch = index + 1 < len(batches) and own + after <= self._room
                arriving = self._fetch(batches[index + 1]) if may_fetch else None
                self._update(batch)
                _wait(leaving)
                leaving = self._send(batch)
        finally:
            _wait([*leaving, *(arriving or ())])
            self._parts.clear()
            self._host.copier.finish()

    def _split(
        self, weight: torch.Tensor, group: int, gradient: torch.Tensor, needs: Needs
    ) -> Iterator[_Part]:
        state, size = dict(self._optimizer.state.get(weight, {})), needs.temporaries
        if not is_away(weight):
            yield _Part(weight, group, gradient, size, state)
            return
        size += 2 * weight.nbytes + needs.state
        least = -(-len(weight) // _most_parts(self._optimizer, weight))
        step = min(max(len(weight) * self._size // size, least), len(weight))
        for start in range(0, len(weight), step):
            rows = slice(start, start + step) if step < len(weight) else None
            yield _Part(weight, group, gradient, size * step // len(weight), state, rows)

    def _batches(self) -> Iterator[list[_Part]]:
        batch, size = list[_Part](), 0
        for part in self._parts:
            if batch and (size + part.bytes > self._size or batch[-1].weight is part.weight):
                yield batch
                batch, size = [], 0
            batch.append(part)
            size += part.bytes
        yield from filter(None, [batch])

    def _fetch(self, batch: Sequence[_Part]) -> list[Wait]:
        waits = list[Wait]()

        def fetched(far: torch.Tensor) -> torch.Tensor:
            near = torch.empty_like(far, device=self._host.device)
            waits.append(self._host.copier.fetch(near, far))
            return near

        for part in (each for each in batch if is_away(each.weight)):
            part.near = [fetched(part.of(unversioned(x))) for x in (part.weight, part.gradient)]
            part.near_state = dict(part.state)
            for key, value in tensors_of(part.state):
                if is_away(value):
                    part.near_state[key] = fetched(part.of(value))
                elif part.rows:  # Every part starts from the same count of steps.
                    part.near_state[key] = value.clone()
        return waits

    def _update(self, batch: Sequence[_Part]) -> None:
        state = self._optimizer.state
        homes = [(x, unversioned(x.weight), state.get(x.weight)) for x in batch if x.near]
        self.begun.update(each.weight for each in batch)
        try:
            for part in batch:
                if part.near:
                    part.weight.data, state[part.weight] = part.near[0], part.near_state
                part.weight.grad = part.near.pop() if part.near else part.gradient
            self.updates.run({each.weight: each.group for each in batch})
        finally:
            for part in batch:
                part.weight.grad = None
            for part, data, own in homes:
                part.near = [unversioned(part.weight)]
                part.near_state = state.pop(part.weight, {})
                part.weight.data = data
                if own is not None:
                    state[part.weight] = own

    def _send(self, batch: Sequence[_Part]) -> list[Wait]:
        host, waits = self._host, list[Wait]()
        for part in (each for each in batch if not (each.near or each.state)):
            made = self._optimizer.state.get(part.weight, {})
            for key, value in tensors_of(made):
                if value.is_cuda and is_large(value):
                    made[key] = host.lasting_like(value).copy_(value)
        for part in (each for each in batch if each.near):
            weight, new, part.near_state = part.weight, part.near_state, {}
            near = part.near.pop()
            waits.append(host.copier.send(near, part.of(unversioned(weight))))
            state = self._optimizer.state[weight] if new else self._optimizer.state.get(weight, {})
            for key, value in tensors_of(new):
                is_split = part.rows is not None and value.shape == near.shape
                if is_split or is_large(value):
                    shape = weight.shape if is_split else value.shape
                    new[key] = far = self._place_for(value, shape, state.get(key))
                    waits.append(host.copier.send(value, part.of(far)))
            state.clear()
            state.update(new)
        return waits

    def _place_for(self, value: torch.Tensor, shape: torch.Size, old: Any) -> torch.Tensor:
        is_pooled = isinstance(old, torch.Tensor) and is_away(old)
        if is_pooled and (old.shape, old.dtype) == (shape, value.dtype):
            return cast(torch.Tensor, old)
        like = value if value.shape == shape else value.new_empty(shape, device="meta")
        return self._host.empty_like(like)


def _wait(waits: list[Wait]) -> None:
    while waits:
        waits.pop()()
