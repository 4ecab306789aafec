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
from tightfit_step._divide.graph import COMPILING, GraphCall
from tightfit_step._divide.room import GradientUse, Room

_SLACK = 0.005
"""The share of a total that is left for what the script comes to hold, such as larger batches."""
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

    @property
    def lasting(self) -> int:
        held = self.footprint
        return held.parameters + held.buffers + held.batch + held.other + held.state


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
        free = total - self.margin.of(total) - reading.lasting - self._during_step(reading)
        most, slack = max(int(free / factor), 0), int(_SLACK * total)
        reserved = int(held.assumed_state / factor) + slack
        if not held.accumulated and held.gradients <= _FEW_GRADIENTS * (most - reserved):
            reserved += int(held.gradients / factor)
        if self.step is not None and not self.is_strict:
            most, reserved = max(most, self.step), reserved + max(self.step - most, 0)
        return Room(most, reserved, slack, reading.use)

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

    def overrun(self, peak: int, reading: Reading) -> str:
        """Returns a warning if a step of this peak may go over the total and is not refused."""
        peaks, gradients = [peak + self._during_step(reading)], reading.footprint.gradients
        # An earlier forward's backward runs last, while this one's gradients wait for it.
        peaks += [call.peak + gradients - call.graph.plan.held for call in reading.waiting]
        needed = self.margin.total_for(reading.lasting, 0) + max(peaks)
        if not self.total or needed <= self.total + 1:
            return ""
        remedy = "Lower the batch size."
        if reading.waiting:
            remedy = "Two forwards come before one backward: compile a function that does both."
        held, total = format_size(needed, round_up=True), format_size(self.total)
        return f"This job may hold {held}, over its total of {total}. {remedy}"

    def _during_step(self, reading: Reading) -> int:
        """Returns what is held throughout the step, and does not last between iterations."""
        held = reading.footprint
        waiting = held.gradients if reading.waiting else 0
        return held.accumulated + waiting + held.update * self.has_arena

    def _total_for_update(self, reading: Reading) -> int:
        held = reading.footprint
        return self.margin.total_for(reading.lasting + held.gradients, held.update)


def _parts(reading: Reading, more: dict[str, int], needed: int) -> tuple[tuple[str, int], ...]:
    held = reading.footprint
    parts = {
        "parameters": held.parameters,
        "buffers": held.buffers,
        "optimizer state": held.state,
        "batches and results": held.batch,
        "other tensors, such as those of a forward that waits for its backward": held.other,
        **more,
    }
    parts["margin"] = needed - sum(parts.values())
    return tuple((what, size) for what, size in parts.items() if size)
