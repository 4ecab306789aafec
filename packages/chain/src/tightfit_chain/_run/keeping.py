"""Counts how many of a job's weights stay on the device, beside a step that is known or guessed."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import torch
from torch.optim import Optimizer

from tightfit_chain._find.blocks import Stacks
from tightfit_chain._find.weights import Slots
from tightfit_chain._plan.describe import Host, Situation
from tightfit_chain._plan.planner import Planner
from tightfit_chain._plan.streams import Streams
from tightfit_chain._plan.traffic import cost_of_a_second, step_traffic
from tightfit_chain._run.streamed import streams_of
from tightfit_remat import Parcel, count_kept, fastest_chain, room_costs
from tightfit_step import Needs, SharedRoom, least_room, local_bytes, temporaries_on

_WORKING = 32
"""Before a step has run, it is taken to need this many times a block's input, beside weights."""
_SPARE = 1.03
"""A step gets this many times the room that was foreseen, since a compiler may correct a plan."""


class Sizes(NamedTuple):
    """The bytes that belong to one weight."""

    weight: int
    gradient: int
    state: int


def input_bytes(stacks: Stacks, arguments: Sequence[torch.Tensor]) -> int:
    """Returns a guess of the size of a block's input. Rows of integers are taken for tokens."""
    weights = list(stacks.blocks[0].module.parameters())
    vectors = [each for each in weights if each.dim() == 1]
    matrices = (min(each.shape) for each in weights if each.dim() == 2)
    token = vectors[-1].nbytes if vectors else 4 * max(matrices, default=1)
    tokens = (x.numel() * token for x in arguments if not x.is_floating_point() and x.dim() < 3)
    return max([1, *tokens, *(each.nbytes for each in arguments if each.is_floating_point())])


def rough_room(streams: Streams, volume: int, is_training: bool) -> int:
    """Returns a guess of the room for a step that has not run, with these weights away."""
    parts = [2 * (x.weights + x.gradients * is_training) for x in streams.blocks.values()]
    parts += (x.weights + x.gradients * is_training for x in (streams.head, *streams.tables))
    return max(parts) + _WORKING * volume


@dataclass
class Keeping:
    """The weights of one call. The first few in `order` stay, and the others are away."""

    weights: Sequence[torch.Tensor]
    slots: Slots
    late: Collection[int]
    optimizers: Mapping[torch.Tensor, tuple[Optimizer, Needs]]
    is_trained: bool
    """False until the job has made a call with gradients."""
    room: SharedRoom
    host: Host
    device: torch.device
    is_card: bool

    @cached_property
    def sizes(self) -> dict[torch.Tensor, Sizes]:
        """AdamW's state is assumed for a weight whose optimizer is not known."""
        found = {}
        for each in self.weights:
            gradient = local_bytes(each) * each.requires_grad * self.is_trained
            state = self.optimizers[each][1].state if each in self.optimizers else 2 * gradient
            found[each] = Sizes(local_bytes(each), gradient, state * self.is_trained)
        return found

    @cached_property
    def order(self) -> list[torch.Tensor]:
        """Those that may leave. Trained ones save the most by staying, and so come first.

        They stay block by block, so that their gradients lie together. Frozen ones stay by size,
        which thins the copies of every block alike.
        """
        movable = {slot.weight: None for slot in self.slots.each}
        return sorted(movable, key=lambda each: 0 if each.requires_grad else local_bytes(each))

    @cached_property
    def free(self) -> int:
        """What the weights in `order` and the step share."""
        return self.room.bytes - sum(map(sum, self.sizes.values())) + self._kept[-1]

    def at_first(self, volume: int) -> int:
        """For a training step that has not run: all, or else as few as the host allows."""
        if self._beside_all() >= _WORKING * volume:
            return len(self.order)
        return self.for_the_host(0, rough_room(self._streams, volume, True))

    def without_gradients(self, volume: int) -> int:
        scale = self.room.fragmentation
        if self.free - self._kept[-1] >= scale * _WORKING * volume:
            return len(self.order)
        room = int(scale * rough_room(self._streams, volume, False)) + self.room.scattered
        parcels = [Parcel(sum(self.sizes[each]), 0) for each in self.order]
        return count_kept(parcels, [(room, 0)], self.free)

    def planned(self, planner: Planner, step: Situation, micro_batches: int) -> int:
        """For a training step that is known. All stay if any of its plans fits beside them."""
        streams, adds, most = self._streams, micro_batches > 1, self._beside_all()
        gradients = sum(each.gradient for each in self.sizes.values()) * (not adds)
        whole = replace(step, streams=Streams(), host=self.host, adds=adds)
        if most >= 0 and planner.has_room(whole, int(most / _SPARE) + gradients, 0):
            return len(self.order)
        host = replace(self.host, room=max(self.host.room - self._kept[-1], 0))
        chain = planner.offered(step := replace(step, streams=streams, host=host, adds=True), 0)
        least = max([self._least_update(), *(each.weights for each in streams.tables)])
        scale, second = _SPARE * self.room.fragmentation, cost_of_a_second(step)
        rooms = [(int(scale * max(n, least)), cost / second) for n, cost in room_costs(chain)]
        traffic = step_traffic(step, fastest_chain(chain), adds)
        exposed = traffic.waiting / (traffic.copying or 1)

        def parcel(own: Sizes) -> Parcel:
            in_step = 2 * own.weight + own.gradient * (micro_batches - 1) / micro_batches
            in_update = sum(own) * bool(own.gradient) / micro_batches
            return Parcel(sum(own), (exposed * in_step + in_update) / host.speed)

        parcels = [parcel(self.sizes[each]) for each in self.order]
        count = count_kept(parcels, rooms, self.free - self.room.scattered)
        return self.for_the_host(min(count, max(len(self.order) - 1, 0)), rooms[0][0])

    def for_the_host(self, count: int, room: int) -> int:
        """Returns a larger count if the host has no room for the others, and the device has."""
        kept = self._kept
        least = next(i for i, size in enumerate(kept) if kept[-1] - size <= self.host.limit)
        return least if least > count and kept[least] + room <= self.free else count

    @cached_property
    def _kept(self) -> list[int]:
        """The bytes that stay, for each count."""
        return [0, *accumulate(sum(self.sizes[each]) for each in self.order)]

    @cached_property
    def _streams(self) -> Streams:
        return streams_of(self.slots, self.late, self.is_card)

    def _least_update(self) -> int:
        def least(weight: torch.Tensor) -> int:
            assumed = None, Needs("", 2 * weight.nbytes, 2 * weight.nbytes)
            optimizer, needs = self.optimizers.get(weight, assumed)
            return least_room(optimizer, weight, needs)

        return max((least(each) for each in self.order if each.requires_grad), default=0)

    def _beside_all(self) -> int:
        """Returns the step's room if nothing is away. It is negative if the update has none."""
        optimizers = {optimizer for optimizer, _ in self.optimizers.values()}
        most = int((self.free - self._kept[-1]) / self.room.fragmentation)
        is_tight = most >= 0 and any(temporaries_on(x, self.device) > most for x in optimizers)
        return -1 if is_tight else most
