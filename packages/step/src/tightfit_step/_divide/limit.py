"""Turns the user's limit into the room that each step has, and words refusals in its terms.

A budget bounds the step. A total bounds the device, so the step gets what the rest of the job
leaves. `auto` is a total that is read off the device. It refuses only what cannot fit in the memory
that was free at first, because the rest is a forecast and the device has the last word.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from tightfit_remat import BudgetError, Footprint, format_size
from tightfit_step._budget import Budget
from tightfit_step._divide import advice
from tightfit_step._divide.graph import COMPILING, GraphCall
from tightfit_step._divide.room import GradientUse, Room

_SLACK = 0.005
"""The share of a total that is left for what the script comes to hold, such as larger batches."""
_UNBOUNDED = 2**60
"""The `most` of a room in which nothing is refused."""
_FEW_GRADIENTS = 0.05
"""Gradients up to this share of the room get theirs at once, so accumulating compiles nothing."""


class Margin(NamedTuple):
    """What an allocator takes from the device above the bytes that it hands out."""

    share: float = 0.0
    bytes: int = 0
    fragmentation: float = 1.0
    """A factor on the memory that is allocated and freed within a step."""

    def of(self, total: int) -> int:
        return int(self.share * total) + self.bytes

    def total_for(self, lasting: int, passing: int) -> int:
        needed = lasting + math.ceil(passing * self.fragmentation) + self.bytes
        return math.ceil(needed / (1 - self.share)) + 1


_CPU_MARGIN = Margin(bytes=COMPILING)


class Reading(NamedTuple):
    """What a job holds at one moment, apart from the running step's own tensors."""

    footprint: Footprint = Footprint()
    use: GradientUse = GradientUse()
    waiting: tuple[GraphCall, ...] = ()
    """The earlier forwards whose backward is still to come."""
    doubtful: int = 0
    """What the latest of those holds. The script may have skipped it, and be about to drop it."""

    @property
    def lasting(self) -> int:
        held = self.footprint
        return held.parameters + held.buffers + held.batch + self.other + held.state

    @property
    def other(self) -> int:
        return self.footprint.other - self.doubtful


@dataclass(frozen=True)
class Limit:
    """The user's budget or total, with what the device has added to it."""

    step: int | None = None
    """The budget in bytes. Under `auto`, what was free at first."""
    total: int | None = None
    margin: Margin = _CPU_MARGIN
    is_given: bool = True
    is_whole_device: bool = False
    is_auto: bool = False
    is_strict: bool = False
    """True if a job that is forecast to go over the total is refused."""
    has_arena: bool = False
    """True if a runtime holds the step's memory during the optimizer's update too."""

    @staticmethod
    def of(budget: Budget | None, has_arena: bool = False) -> "Limit":
        kind, size = (budget.kind, int(budget.value)) if budget else (None, 0)
        return Limit(
            step=size if kind == "bytes" else None,
            total=size if kind == "total" else None,
            is_given=budget is not None,
            is_whole_device=kind in ("total", "auto"),
            is_auto=kind == "auto",
            is_strict=kind == "total",
            has_arena=has_arena,
        )

    def room(self, reading: Reading) -> Room:
        held, total, factor = reading.footprint, self.total, self.margin.fragmentation
        if not self.is_given:
            return Room(use=GradientUse(stepped=reading.use.stepped))
        if total is None:
            return Room(self.step, held.accumulated, 0, reading.use)
        most, slack = max(int(self._free(total, reading) / factor), 0), int(_SLACK * total)
        reserved = int((held.assumed_state + _for_waiting(reading)) / factor) + slack
        if not held.accumulated and held.gradients <= _FEW_GRADIENTS * (most - reserved):
            reserved += int(held.gradients / factor)
        if self.step is not None and not self.is_strict:
            most, reserved = max(most, self.step), reserved + max(self.step - most, 0)
        return Room(most, reserved, slack, reading.use)

    @property
    def scattered(self) -> int:
        """What weights that come and go leave unused in a card's pages: the margin once more."""
        return self.margin.of(self.total or 0) if self.margin.share else 0

    def beside(self, reading: Reading) -> int:
        """Returns what a total leaves beside what lasts between iterations. It may be negative."""
        total = self.total or 0
        return total - self.margin.of(total) - int(_SLACK * total) - reading.lasting

    def room_without_gradients(self, reading: Reading, trained_in: int | None) -> Room:
        """Returns the room of a call that has no backward. `trained_in` is the latest budget.

        A budget is for training steps. Such a call is planned for it, but never refused.
        """
        if self.total is not None:
            return self.room(without_gradients(reading))._replace(use=GradientUse())
        budget = (self.step or trained_in) if self.is_given else None
        return Room(_UNBOUNDED, _UNBOUNDED - budget) if budget else Room()

    def advised(
        self, error: BudgetError, reading: Reading, batch: advice.Batch, is_training: bool
    ) -> BudgetError:
        """Returns the refusal of a step with only the remedies that can make up what is missing."""
        held, factor = reading.footprint, self.margin.fragmentation
        spare = error.limit
        if self.is_strict and self.total:
            spare = int(self._free(self.total, reading) / factor)
        if error.kind == "total" or spare is None:
            return error
        if not is_training:
            return replace(error, remedies=advice.for_evaluation(error, batch, spare))
        made = 0 if held.accumulated else held.gradients
        outside = (held.accumulated, held.state) if self.total else ()
        left = advice.Spare(spare, made, *outside)
        return replace(error, remedies=advice.for_training(error, batch, left))

    def restated(self, error: BudgetError, reading: Reading) -> BudgetError:
        """Returns the refusal of a step in terms of the limit that the user gave."""
        if error.kind == "total":
            return error
        if not (self.is_strict and self.total):
            return replace(error, limit=self.room(reading).most or error.limit)
        held, assumed = self._during_step(reading), reading.footprint.assumed_state
        needed = self.margin.total_for(reading.lasting + held, error.floor)
        floor = max(needed, self._total_for_update(reading))
        more = {
            "gradients": held,
            "the step's own tensors": error.floor,
            "room for the optimizer's update": floor - needed,
            "room for AdamW's state, which is assumed": assumed,
        }
        floor += math.ceil(assumed / (1 - self.margin.share))
        left = format_size(self.room(reading).most or 0)
        cause = f"The total leaves the step {left} of the {format_size(error.floor)} that it needs."
        return replace(
            error,
            floor=floor,
            limit=self.total,
            causes=(cause, *error.causes),
            kind="total",
            subject="This job",
            parts=_parts(reading, more, floor),
        )

    def update_refusal(self, reading: Reading) -> BudgetError | None:
        """Returns the error for an optimizer whose update does not fit in the total."""
        held, total, needed = reading.footprint, self.total, self._total_for_update(reading)
        if not (total and held.optimizer and needed > total):
            return None
        remedies = ["use an optimizer with less state", "train fewer parameters, as with LoRA"]
        if held.gradients and self.margin.total_for(reading.lasting, 0) <= total:
            remedies.insert(0, "use tightfit.step_in_backward(optimizer), which keeps no gradients")
            if self.margin.total_for(reading.lasting + held.gradients, 0) <= total:
                remedies.insert(0, "give the optimizer fused=True or foreach=False, to copy less")
        return BudgetError(
            needed,
            total,
            causes=("No plan of the step can lower that.",),
            remedies=tuple(remedies),
            kind="total",
            subject=f"{held.optimizer}'s update",
            parts=_parts(
                reading, {"gradients": held.gradients, "temporaries": held.update}, needed
            ),
        )

    def with_offload(self, error: BudgetError, reading: Reading, needed: int | None) -> BudgetError:
        """Returns a total's refusal with offload as its first remedy, if `needed` bytes fit."""
        held = reading.footprint
        free = self.beside(reading) + held.parameters + held.state - self.scattered
        if error.kind != "total" or needed is None or needed * self.margin.fragmentation > free:
            return error
        return replace(error, remedies=tuple(dict.fromkeys([advice.OFFLOAD, *error.remedies])))

    def overrun(self, peak: int, reading: Reading) -> str:
        """Returns a warning if a step of this peak may go over the total and is not refused."""
        gradients = reading.footprint.gradients
        peaks = [peak + self._during_step(reading) + _for_waiting(reading)]
        # An earlier forward's backward runs last, while this one's gradients wait for it.
        later = gradients + reading.doubtful
        peaks += [call.peak + later - call.graph.plan.held for call in reading.waiting]
        needed = self.margin.total_for(reading.lasting, 0) + max(peaks)
        if not self.total or needed <= self.total + 1:
            return ""
        remedy = "Lower the batch size."
        if reading.waiting:
            remedy = (
                "Two forwards come before one backward: compile a function that does both. If the "
                "first has no backward, delete its loss before the next call, or use no_grad."
            )
        held, total = format_size(needed, round_up=True), format_size(self.total)
        return f"This job may hold {held}, over its total of {total}. {remedy}"

    def _during_step(self, reading: Reading) -> int:
        """Returns what is held throughout the step, and does not last between iterations."""
        held = reading.footprint
        return held.accumulated + held.update * self.has_arena

    def _free(self, total: int, reading: Reading) -> int:
        return total - self.margin.of(total) - reading.lasting - self._during_step(reading)

    def _total_for_update(self, reading: Reading) -> int:
        held = reading.footprint
        return self.margin.total_for(reading.lasting + held.gradients, held.update)


def without_gradients(reading: Reading) -> Reading:
    """Returns the reading for a call that makes no gradient, and is followed by no update."""
    held = replace(reading.footprint, gradients=0, update=0, assumed_state=0)
    return reading._replace(footprint=held)


def _for_waiting(reading: Reading) -> int:
    """Returns what the latest waiting forward takes if its backward comes. Nothing is refused."""
    return reading.doubtful + reading.footprint.gradients if reading.waiting else 0


def _parts(reading: Reading, more: dict[str, int], needed: int) -> tuple[tuple[str, int], ...]:
    held = reading.footprint
    parts = {
        "parameters": held.parameters,
        "buffers": held.buffers,
        "optimizer state": held.state,
        "batches and results": held.batch,
        "other tensors, such as those of a forward that waits for its backward": reading.other,
        **more,
    }
    parts["margin"] = needed - sum(parts.values())
    return tuple((what, size) for what, size in parts.items() if size)
