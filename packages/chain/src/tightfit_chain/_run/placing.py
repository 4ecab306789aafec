"""Decides before each call which weights stay on the device.

A job that fits keeps them all. Otherwise its first step runs with all of them away, and shows what
each room would cost the step. From then on the weights and the step share the memory. The choice is
made again for a larger batch, and when the optimizer or the free memory has changed.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from tightfit_chain._find.blocks import Stacks
from tightfit_chain._find.weights import find_slots
from tightfit_chain._plan.describe import Host, Situation
from tightfit_chain._plan.streams import Streams
from tightfit_chain._plan.traffic import Traffic, cost_of_a_second, step_traffic
from tightfit_chain._run.foreseeing import grown
from tightfit_chain._run.job import Job
from tightfit_chain._run.keeping import Keeping, Sizes, input_bytes, rough_room
from tightfit_chain._run.streamed import Streamed, streams_of
from tightfit_graph import is_away
from tightfit_remat import Offloaded, fastest_chain, format_size
from tightfit_step import Residence, SharedRoom, local_bytes, may_leave

_LESS, _MORE = 0.995, 1.05
"""The weights are placed again once the free memory has changed by these factors."""
_HELD_BACK = 0.1
"""The share of the free memory that later steps get in addition, after one has not fitted."""
_Sides = tuple[int, ...]


class HostError(RuntimeError):
    """What is to be offloaded does not fit in the host's budget."""


class _Placed(NamedTuple):
    """What the latest choice was made for."""

    weights: Sequence[tuple[int, Sizes]] = ()
    step: object = None
    free: int = 0


class Placer:
    """The weights of one job. Its steps are those of `job`, and it holds none of its modules."""

    def __init__(self, job: Job, residence: Residence) -> None:
        self.job, self.residence = job, residence
        self.away = Sizes(0, 0, 0)
        """What the weights that are away take on the host, or will take."""
        self.can_give_way = False
        """True if some weights are on the device that could leave it."""
        self._late = set[int]()
        self._volume = 0
        self._sides: _Sides = ()
        """The size of the largest training call so far, and the sides of its arguments."""
        self._step: tuple[Situation, _Sides] | None = None
        """The largest training step that has run as a chain, with its sides."""
        self._placed, self._kept = _Placed(), 0
        self._held_back, self._must_empty = 0, False

    def place(
        self,
        stacks: Stacks,
        arguments: Sequence[torch.Tensor],
        room: SharedRoom,
        host: Host,
        is_card: bool,
    ) -> Streamed | None:
        """Moves the weights for a call. Returns those that are away, if any are."""
        residence, volume = self.residence, input_bytes(stacks, arguments)
        self._note(volume, tuple(side for each in arguments for side in each.shape))
        if room.has_waiting and self._placed.weights:  # Its backward needs them where they are.
            self.can_give_way, slots = False, find_slots(stacks, is_away)
            return Streamed(residence, slots, self._late, is_card) if slots.each else None
        keeping = Keeping(
            list({each: None for root in stacks.roots.values() for each in root.parameters()}),
            find_slots(stacks, residence.may_move),
            self._late,
            residence.needs(),
            self._volume > 0,
            room._replace(bytes=room.bytes - self._held_back),
            host,
            residence.device,
            is_card,
        )
        self._kept = self._count(keeping, volume)
        away = set(keeping.order[self._kept :])
        self.away = Sizes(*(sum(keeping.sizes[x][part] for x in away) for part in range(3)))
        self.can_give_way = self._kept > 0 and not self._must_empty
        self._must_empty = False
        _check_host(self.away, host.limit)
        residence.place(keeping.weights, away, keeping.order[: self._kept])
        slots = keeping.slots.only(is_away)
        return Streamed(residence, slots, self._late, is_card) if away else None

    def give_way(self) -> None:
        """Has the next call run with every weight away, since this one has not fitted."""
        self._held_back += int(_HELD_BACK * self._placed.free) * torch.is_grad_enabled()
        self._must_empty, self.can_give_way = True, False

    def gather(self, roots: Collection[torch.nn.Module]) -> None:
        """Puts every weight on the device, for a call that cannot fetch them as it goes."""
        self._forget()
        self.residence.gather(roots)

    def close(self, root: torch.nn.Module) -> None:
        self._forget()
        self.residence.close(root)

    def offloaded(self) -> Offloaded | None:
        """Returns the figures of the latest training step, if weights were away in it."""
        if not (latest := self.job.latest) or not latest.decision.situation.streams:
            return None
        step, plan = latest.decision.situation, latest.decision.plan
        (weights, gradients, state), count = self.away, self.residence.micro_batches
        total = step_traffic(step, plan, False)
        total = total.plus(step_traffic(step, plan, True), count - 1)
        trained = gradients + state  # A gradient is as large as its weight.
        update = Traffic.of(trained + gradients, trained, step.host.speed, step.streams.overlaps)
        total = total.plus(update)
        fitting = replace(step, ran=(), streams=Streams())
        fastest = fastest_chain(self.job.planner.offered(fitting, 0))
        return Offloaded(
            weights=weights,
            gradients=gradients,
            state=state,
            parked=sum(option.parked for option in plan.options),
            micro_batches=count,
            fetched=total.fetched,
            sent=total.sent,
            link_speed=step.host.speed,
            copying_seconds=total.copying,
            waiting_seconds=total.waiting,
            seconds=total.computing + total.waiting,
            fitting_seconds=count * fastest.cost / cost_of_a_second(step),
        )

    def _forget(self) -> None:
        self._placed, self.away, self.can_give_way = _Placed(), Sizes(0, 0, 0), False

    def _note(self, volume: int, sides: _Sides) -> None:
        latest, paths = self.job.latest, self.job.histories[True].paths
        if latest and paths and (self._step is None or paths[0].sides == self._sides):
            self._step = replace(latest.decision.situation, ran=()), paths[0].sides
        if torch.is_grad_enabled() and volume > self._volume:
            self._volume, self._sides = volume, sides

    def _count(self, keeping: Keeping, volume: int) -> int:
        """Returns how many weights stay. A call without gradients only ever sends more away."""
        placed, micro_batches = self._placed, self.residence.micro_batches
        weights = [(id(each), keeping.sizes[each]) for each in keeping.order]
        is_same = [key for key, _ in weights] == [key for key, _ in placed.weights]
        if self._must_empty:
            self._placed = _Placed(weights)
            return keeping.for_the_host(0, 0)
        if not torch.is_grad_enabled():
            count = keeping.without_gradients(volume)
            if is_same and count >= self._kept:
                return self._kept
            self._placed = _Placed(weights)
            return count
        optimizers = {id(optimizer) for optimizer, _ in keeping.optimizers.values()}
        step_is = self._volume, self._step is None, micro_batches, optimizers
        now = _Placed(weights, step_is, keeping.free)
        if now[:2] == placed[:2] and _LESS * placed.free <= now.free <= _MORE * placed.free:
            return self._kept
        self._placed = now
        if self._step is None or len(self._step[1]) != len(self._sides):
            return keeping.at_first(self._volume)
        step, sides = self._step
        larger = {old: new for old, new in zip(sides, self._sides, strict=True) if old != new}
        return keeping.planned(self.job.planner, grown(step, sides, larger), micro_batches)


class Prospect:
    """What a model would need with offload, by a guess. It holds none of the model."""

    def __init__(self, stacks: Stacks) -> None:
        slots = find_slots(stacks, may_leave)
        movable = {slot.weight for slot in slots.each}
        weights = {each for root in stacks.roots.values() for each in root.parameters()}
        self._streams: Streams = streams_of(slots, (), is_card=True)
        self._staying = sum(local_bytes(x) * (1 + 3 * x.requires_grad) for x in weights - movable)

    def room(self, stacks: Stacks, arguments: Sequence[torch.Tensor]) -> int | None:
        """Returns the bytes for a training call and the weights that stay. None if all would."""
        volume = input_bytes(stacks, arguments)
        return self._staying + rough_room(self._streams, volume, True) if self._streams else None


def _check_host(away: Sizes, limit: int) -> None:
    if (needed := sum(away)) > limit:
        names = "weights", "gradients", "optimizer state"
        parts = (f"{format_size(n)} of {what}" for what, n in zip(names, away, strict=True) if n)
        raise HostError(
            f"This job would keep {format_size(needed, round_up=True)} on the host, and "
            f"remat.host_budget is {format_size(limit)}. That is {', '.join(parts)}. Raise "
            "host_budget, whose default is at most half of the free space; raise the total; or use "
            "an optimizer with less state."
        )
