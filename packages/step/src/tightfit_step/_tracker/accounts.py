"""What a job holds against its limit, and the room that this leaves for each call."""

import warnings
from dataclasses import replace
from typing import NamedTuple, Protocol

import torch

from tightfit_remat import BudgetError, format_size
from tightfit_step._budget import Budget
from tightfit_step._device.allocator import Cap, allocator_figures
from tightfit_step._device.devices import Devices
from tightfit_step._divide.division import Division, Totals
from tightfit_step._divide.graph import GraphCall
from tightfit_step._divide.limit import Limit, Reading, without_gradients
from tightfit_step._divide.room import Room
from tightfit_step._observe.job_memory import JobMemory
from tightfit_step._tracker.figures import Figures
from tightfit_step._tracker.forwards import Forwards
from tightfit_step._tracker.surroundings import Surroundings


class Arena(Protocol):
    """A runtime that holds the step's memory between steps too."""

    def arena_bytes(self) -> int: ...

    def begin_step(self, room: int | None) -> None:
        """Takes, before a step's first graph, the most that it may hold for the graphs."""


class SharedRoom(NamedTuple):
    """The part of a total that the weights, their gradients and state, and a step share."""

    bytes: int
    fragmentation: float
    """A factor on the step's part."""
    scattered: int
    """What is lost to partly used pages once some weights come and go."""
    has_waiting: bool
    """True if a forward waits for its backward, so that the weights must stay where they are."""


class Accounts:
    """The state that all the parts of a tracker share. `reserve` is what `auto` leaves free."""

    def __init__(self, budget: Budget | None, reserve: int, arena: Arena | None) -> None:
        self.limit, self.division = Limit.of(budget, arena is not None), Division(budget)
        self.memory, self.cap = JobMemory(arena.arena_bytes if arena else None), Cap()
        self.surroundings, self.forwards = Surroundings(), Forwards()
        self.reading = Reading()
        """What the job held as the latest training step began."""
        self.evaluation = Reading()
        """What the job held as the latest call without gradients began."""
        self.latest = Totals(budget=self.limit.step)
        """The latest training step that has ended."""
        self.reserved = 0
        """What the graphs that are being planned should leave free."""
        self.with_offload: int | None = None
        """What the latest training call and the weights would need if offload were turned on."""
        self._reserve = reserve
        self._supposes_accumulation = False
        self._evaluation_peak = 0
        self._began_with: Reading | None = None
        self._read_devices: set[torch.device] = set()
        self._latest_devices: Devices | None = None
        self._said: set[str] = set()

    def begin(self, arguments: object, waiting: tuple[GraphCall, ...], is_training: bool) -> bool:
        """Reads what the job holds as a call begins. Returns True if a step's room has changed.

        The `waiting` forwards have not had their backward.
        """
        self._supposes_accumulation = False
        self.memory.note_arguments(arguments)
        if self.limit.is_whole_device and self.memory.is_card:
            self.memory.read_card()
            self.cap.hold("forward")
        reading = self._read(waiting)
        if not is_training:
            self.evaluation = reading
            return False
        self.reading = reading
        if has_changed := reading != self._began_with:
            self._began_with = reading
            self.division = self.division.in_room(self._room())
        return has_changed

    def forget_room(self) -> None:
        """Has the next step work its room out anew, even if the job holds the same."""
        self._began_with = None

    def suppose_accumulation(self, does: bool) -> None:
        """Has a total's room be that of a later micro-batch, or the real one again."""
        if self.limit.is_strict and does != self._supposes_accumulation:
            self._supposes_accumulation = does
            self.read_again()

    def prepare(self, devices: Devices, is_training: bool) -> None:
        """Reads the room again, for a call on these devices. Raises if the update cannot fit."""
        if self.limit.is_whole_device and devices is not self._latest_devices:
            self._reach(devices)
        if is_training:
            self.read_again()
            self.check_update()
        else:
            self.evaluation = self._read(self.evaluation.waiting)

    def shared_room(
        self, devices: Devices, arguments: object, waiting: tuple[GraphCall, ...]
    ) -> SharedRoom:
        """Reads it before a call begins."""
        memory = self.memory
        memory.note_arguments(arguments)
        if devices is not self._latest_devices:
            self._reach(devices)
            self.cap.release("forward")
        if memory.is_card:
            memory.read_card()
        reading = memory.read(waiting)
        free = self.limit.beside(reading) + reading.footprint.parameters + reading.footprint.state
        free -= self.surroundings.most_wanted(memory.argument_bytes)
        return SharedRoom(
            free, self.limit.margin.fragmentation, self.limit.scattered, bool(waiting)
        )

    def room_for_update(self) -> tuple[int, int]:
        """Returns what is free for an update of a few weights at a time, and the total."""
        if self.memory.is_card:
            self.memory.read_card()
        reading = self.memory.read()
        held = reading.footprint
        free = self.limit.beside(reading) - held.gradients - held.assumed_state
        free -= min(self._scattered, free // 2)
        return max(int(free / self.limit.margin.fragmentation), 0), self.limit.total or 0

    def note_moved(self, has_away: bool) -> None:
        self.memory.note_moved(has_away)
        self.forget_room()

    def room(self, is_training: bool) -> Room:
        if is_training:
            return self.division.room
        return self.limit.room_without_gradients(self.evaluation, self.latest.budget)

    @property
    def between_steps(self) -> Reading:
        """What the job holds once the latest step's update has freed its gradients."""
        held = replace(self.reading.footprint, accumulated=0)
        return without_gradients(self.reading._replace(footprint=held))

    def restated(self, error: BudgetError, is_training: bool = True) -> BudgetError:
        """Returns the refusal of a call in terms of the limit that the user gave."""
        limit = self.limit
        reading = self.reading if is_training else without_gradients(self.evaluation)
        advised = limit.advised(error, reading, self.memory.batch, is_training)
        restated = limit.restated(advised, reading)
        return limit.with_offload(restated, reading, self.with_offload if is_training else None)

    def read_again(self) -> None:
        self.reading, self._began_with = self._read(self.reading.waiting), None
        self.division = self.division.corrected(self._room(self.reserved))

    def check_update(self) -> None:
        if error := self.limit.update_refusal(self.reading):
            error = self.limit.with_offload(error, self.reading, self.with_offload)
            if self.limit.is_strict:
                raise error
            self.warn_once("update", str(error).rpartition("\n")[0])

    def publish(self, totals: Totals) -> None:
        self.latest = totals
        if totals.overrun:
            warnings.warn(totals.overrun, stacklevel=1)
        elif overrun := self.limit.overrun(totals.peak, self.reading):
            self.warn_once("overrun", overrun)

    def note_evaluation(self, peak: int) -> None:
        """Warns if a call without gradients is over a budget, which never refuses one.

        Under a total, it checks the call beside a forward that waits for its backward.
        """
        self._evaluation_peak, waiting = peak, self.evaluation.doubtful
        if (
            self.limit.is_strict
            and waiting
            and peak + waiting > (most := self.room(False).most or 0)
        ):
            self.forget_room()
            self.forwards.check_evaluation(peak, waiting, most)
        if self.limit.total is None and peak > (budget := self.limit.step or peak):
            self.warn_once(
                "evaluation",
                f"A call without gradients may hold {format_size(peak, round_up=True)}, which is "
                f"over the budget of {format_size(budget)}. Give it a smaller batch, or have it "
                "return less.",
            )

    def is_crowded(self, is_training: bool) -> bool:
        """True if a call like the latest of its kind would not fit beside the waiting forwards."""
        reading, most = (
            self.reading if is_training else self.evaluation,
            self.room(is_training).most,
        )
        if most is None or not self.limit.is_whole_device:
            return False
        needed = self.latest.peak + reading.footprint.gradients
        return reading.doubtful + (needed if is_training else self._evaluation_peak or most) > most

    def leave_room(self, forwards: int) -> None:
        """Has later steps leave room for this many forwards in all, or with 0 for an evaluation."""
        reading, room = self.reading, self.division.room
        counted = sum(call.graph.plan.held for call in reading.waiting) - reading.doubtful
        most = (room.most or 0) + counted - room.slack
        shared = (most - reading.footprint.gradients) // max(forwards, 1)
        self.forwards.limit(shared if forwards else most - self._evaluation_peak)
        self.forget_room()

    def warn_of(self, subject: str, opening: str, error: BudgetError) -> None:
        """Warns once of a refusal that may come, without its words of running out of memory."""
        text = str(error).rpartition("\n")[0]
        self.warn_once(subject, f"{opening} {text}")

    def warn_once(self, subject: str, message: str) -> None:
        if subject not in self._said:
            self._said.add(subject)
            warnings.warn(message, stacklevel=1)

    def figures(self) -> Figures:
        limit, memory, latest, room = self.limit, self.memory, self.latest, self.division.room
        budget, total = latest.budget, limit.total
        if limit.is_whole_device and room.most is not None:
            budget = max(room.aim, min(latest.peak, room.most))
        margin = limit.margin.of(total) if total else 0
        return Figures(
            calls=tuple(call.graph for call in latest.calls),
            budget=budget,
            room=room.most,
            peak=latest.peak,
            uncompiled=latest.uncompiled,
            hooks=max((call.hooks for call in latest.calls), default=0),
            is_settled=self.division.keeps(latest.calls),
            footprint=replace(self.reading.footprint, total=total, margin=margin),
            engine=memory.engines.bytes,
            parameters=memory.parameters.bytes,
            trained=memory.parameters.trained_bytes,
            **allocator_figures(memory.device) if memory.is_card else {},
        )

    def _read(self, waiting: tuple[GraphCall, ...]) -> Reading:
        latest = sum(call.graph.plan.held for call in self.latest.calls) if waiting else 0
        reading = self.memory.read(waiting, latest)
        if self._supposes_accumulation and (gradients := reading.footprint.gradients):
            held = replace(reading.footprint, accumulated=gradients)
            return reading._replace(footprint=held, use=reading.use._replace(adds=True))
        return reading

    def _room(self, reserved: int = 0) -> Room:
        """Returns the room of a training step, less what the script is known to add to it."""
        if (room := self.limit.room(self.reading)).most is None:
            return room
        around = self.surroundings.reserved(room, self.memory.argument_bytes)
        reserved += max(around, self.forwards.reserved(room))
        return room._replace(reserved=room.reserved + reserved + self._scattered)

    @property
    def _scattered(self) -> int:
        """What plans leave free on a card, beyond the margin, while weights are offloaded."""
        return self.limit.scattered * self.memory.has_away

    def _reach(self, devices: Devices) -> None:
        """Takes in the devices of a graph, once the libraries that it needs have started."""
        memory, self._latest_devices = self.memory, devices
        memory.note_libraries(devices.started)
        if not devices.each <= self._read_devices:
            self._read_devices |= devices.each
            held = memory.device, memory.is_card, memory.existing_bytes()
            self.limit = limit = devices.limit(self.limit, self._reserve, *held)
            if limit.total and memory.is_card and not limit.is_auto:
                self.cap.release("forward")
                self.cap = Cap(memory.device, limit.total)
                self.cap.hold("forward")
