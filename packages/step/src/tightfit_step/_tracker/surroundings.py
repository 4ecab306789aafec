"""What a script adds to a step after the call has returned, and the room that plans leave for it.

It may compute the loss outside the model, run other modules, or keep the graph through backward.
All that is known when it calls `backward()`, where it is checked before any gradient changes.
"""

import warnings
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from tightfit_remat import BudgetError, format_size
from tightfit_step._backward.backwards import Backward
from tightfit_step._divide.division import Totals
from tightfit_step._divide.room import Room
from tightfit_step._observe.gap import Gap
from tightfit_step._observe.meter import NUMBERS, Meter
from tightfit_step._observe.outside import Outside
from tightfit_step._observe.storages import LiveStorages

_PLANNED_AGAIN = "Later steps are planned to leave room for that."


@dataclass
class Returned:
    """A training step whose call has returned."""

    nodes: range = range(0)
    """The ids of its autograd nodes."""
    totals: Totals = field(default_factory=Totals)
    batch: int = 0
    """The bytes of its arguments, with which the code after it is taken to grow."""
    results: LiveStorages = field(default_factory=LiveStorages)
    result_bytes: int = 0
    gap: Gap | None = None
    retaining: int = 0
    """What its plans left free for a backward that keeps the graph."""
    backwards: int = 0
    """How many backwards have reached it."""

    @property
    def held(self) -> int:
        return sum(call.graph.plan.held for call in self.totals.calls) + self.totals.uncompiled

    @property
    def least_held(self) -> int:
        """What it would hold on the plans that hold least."""
        plans = (call.graph.plan for call in self.totals.calls)
        least = (min([plan.held, *(each.held for each in plan.options)]) for plan in plans)
        return sum(least) + self.totals.uncompiled


class _Measured(NamedTuple):
    """The code after one step."""

    size: int
    """Its saved tensors and largest gradient, by which other steps are compared with it."""
    extra: int
    """Its peak, on top of what the step holds."""
    incoming: int
    """The part of that which the step's plan counts too, as incoming gradients."""
    batch: int
    held: int
    """What the step held."""


class Surroundings:
    """Learns what the script does around its steps."""

    def __init__(self) -> None:
        self.step = Returned()
        self._measured: dict[bool, _Measured] = {}
        """For the code after a step under True, and for a forward without one under False."""
        self._leaves_room = False
        """True once the measured code has been found not to fit beside the step's plan."""
        self._for_retaining = self._most_wanted = 0

    def most_wanted(self, batch: int) -> int:
        """Returns the most that the script has been seen to add, or will with these arguments."""
        if known := self._measured.get(True):
            growth = batch / known.batch if known.batch else 1
            self._most_wanted = max(self._most_wanted, int(growth * known.extra))
        return max(self._most_wanted, self._for_retaining)

    def reserved(self, room: Room, batch: int) -> int:
        """Returns what the plans of a step with arguments of this size should leave free."""
        if (known := self._measured.get(True)) is None:
            return self._for_retaining
        growth = batch / known.batch if known.batch else 1
        self._leaves_room |= growth * (known.held + known.extra) > room.aim
        outside = int(growth * max(known.extra - known.incoming, 0)) * self._leaves_room
        return max(outside, self._for_retaining)

    def note_returned(self, nodes: range, totals: Totals, batch: int) -> Returned:
        self.step = Returned(nodes, totals, batch, retaining=self._for_retaining)
        return self.step

    @property
    def has_measured(self) -> bool:
        return True in self._measured

    def check_outside(self, outside: Outside, saved: list[torch.Tensor], most: int) -> Meter | None:
        """Raises if the code outside is known not to fit. Returns a meter if it is to be measured.

        `saved` is what that code holds for backward, and `most` the room for it and the step.
        """
        step, meter = self._step_of(outside), Meter()
        meter.storages.add(None, saved)
        size = meter.live + outside.largest
        meter.storages.add_living(None, step.results)
        meter.peak = meter.live
        known = self._measured.get(outside.reaches_step)
        is_new = known is None or size > known.size or step.gap is not None
        extra = meter.live - step.result_bytes
        if known and not is_new:
            extra = max(extra, known.extra * size // max(known.size, 1))
        is_final = self._leaves_room and not is_new
        if (needed := (step.held if is_final else step.least_held) + extra) > most:
            raise _refusal(needed, most, extra, outside.reaches_step)
        if not is_new:
            return None
        self._measured[outside.reaches_step] = _Measured(
            max(size, known.size if known else 0),
            max(extra, known.extra if known else 0),
            outside.incoming,
            step.batch,
            step.held,
        )
        outside.measure(meter)
        return meter

    def note_outside(self, reaches_step: bool, meter: Meter, most: int) -> None:
        """Takes in the measurement, after its backward. An error here would lose the gradients."""
        step, known = self.step if reaches_step else Returned(), self._measured[reaches_step]
        between, step.gap = step.gap.meter.peak if step.gap else 0, None
        extra = max(meter.peak - step.result_bytes, between, known.extra - NUMBERS) + NUMBERS
        self._measured[reaches_step] = known._replace(extra=extra)
        if step.held + extra > most:
            can_fit = step.least_held + extra <= most
            warnings.warn(
                f"The last step held {format_size(step.held + extra, round_up=True)}, where it had "
                f"{format_size(most)}. {_cause(extra, reaches_step)} "
                f"{_PLANNED_AGAIN if can_fit else 'No plan has room for that.'}",
                stacklevel=1,
            )

    def check_retained(self, backward: Backward, existing: int, room: Room) -> None:
        """Raises or warns if a backward that keeps the graph, or follows one, may not fit.

        The same goes for one that returns gradients which the plan would add to earlier ones. The
        room has `existing` bytes of those in it.
        """
        keeps_graph, returned = backward.keeps_graph, backward.returned
        step, calls = self.step, self.step.totals.calls
        made, step.backwards = sum(call.graph.gradients for call in calls), step.backwards + 1
        earlier = made * (step.backwards > 1)  # The plan does not expect any gradient to exist.
        earlier += returned
        if room.most is None or not (keeps_graph or earlier):
            return
        if (most := step.totals.peak + step.held * keeps_graph + earlier + existing) <= room.most:
            return
        cause = (
            "With retain_graph=True, backward frees no saved activation, and the next backward "
            "makes its gradients beside those of the first."
        )
        if returned and not keeps_graph:
            cause = "autograd.grad returns new gradients beside those that the parameters have."
        aim, peak = room.most - room.reserved + step.retaining, step.totals.peak
        options = calls[0].frontier() if len(calls) == 1 else []
        fitting = (o.peak for o in options if o.peak + o.held * keeps_graph + earlier <= aim)
        wanted = aim - max(fitting, default=max(aim - (most - existing - peak), 0))
        if not all(call.graph.is_at_floor for call in calls):  # The same plan must not serve again.
            wanted = max(wanted, aim + room.slack - peak + 1)
        if wanted <= step.retaining or step.least_held + made > room.most:
            remedies = "add up the losses and call backward() once", *BudgetError.remedies
            raise BudgetError(most, room.most, causes=(cause,), remedies=remedies)
        self._for_retaining = max(wanted, self._for_retaining)
        warnings.warn(
            f"This step may hold {format_size(most, round_up=True)}, which is over the budget of "
            f"{format_size(room.most)}. {cause} {_PLANNED_AGAIN}",
            stacklevel=1,
        )

    def _step_of(self, outside: Outside) -> Returned:
        return self.step if outside.reaches_step else Returned()


def _cause(size: int, reaches_step: bool) -> str:
    if reaches_step:
        return f"The code between the model's call and its backward takes {format_size(size)}."
    return (
        f"A forward that went past the model's compiled call takes {format_size(size)}. Calls of "
        "model.forward(x), of other methods and of submodules run uncompiled, with no plan."
    )


def _refusal(needed: int, most: int, extra: int, reaches_step: bool) -> BudgetError:
    remedy = "call model(x), or give the function that you call to tightfit.compile"
    if reaches_step:
        remedy = "compute the loss inside the model, or in a function given to tightfit.compile"
    causes = (_cause(extra, reaches_step),)
    return BudgetError(needed, most, causes=causes, remedies=(remedy, *BudgetError.remedies))
