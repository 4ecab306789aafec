"""Turns a step as it was seen, graphs and uncompiled code, into a `StepTrace` and divides it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from tightfit_remat import BudgetError, Call, Fixed, Option, StepPlan, StepTrace, check_step
from tightfit_step._divide.divide import divide, first_peak
from tightfit_step._divide.graph import GraphCall

Options = Sequence[Sequence[Option]]
"""For each call of a step, the plans that it may run."""


@dataclass(frozen=True)
class Stretch:
    """The uncompiled code that leads up to one graph, or to the step's result."""

    held: int = 0
    scratch: int = 0
    """Its temporaries, which are estimated until they have been measured."""
    gradients: int = 0
    constants: int = 0
    """What it passes on that needs no gradient. That may be a mask it made, or the batch."""
    growth: float = 1.0
    """How many times as much it may take on a larger batch that the same plans serve."""
    gap: int = 0
    """What other modules take after it, before the backward begins."""


@dataclass(frozen=True)
class SeenStep:
    """The calls of one step, with a stretch before each and one after the last."""

    calls: tuple[GraphCall, ...]
    stretches: tuple[Stretch, ...]

    @property
    def uncompiled(self) -> int:
        """What uncompiled code keeps for backward."""
        return sum(map(self._held, self.stretches))

    @property
    def outside(self) -> int:
        """What uncompiled code keeps, with all its temporaries."""
        return sum(each.held + each.scratch + each.gap for each in self.stretches)

    def peak(self, options: Sequence[Option]) -> int:
        """Returns the step's peak if each call runs its one of these options."""
        return first_peak(self._trace([[each] for each in options]))

    def divided(self, options: Options, limit: int) -> StepPlan:
        """Returns a checked plan. Raises `BudgetError`.

        It leaves room for the uncompiled code to grow, and for what runs before the backward. If
        there is no such room, each call stays on its first option, as long as those fit.
        """
        if (roomy := self._trace(options, is_roomy=True)) != self._trace(options):
            for trace in (roomy, self._trace([each[:1] for each in options])):
                with suppress(BudgetError):
                    return _checked(trace, limit)
        return _checked(self._trace(options), limit)

    def _trace(self, options: Options, is_roomy: bool = False) -> StepTrace:
        items: list[Call | Fixed] = []
        pairs = sorted(zip(self.calls, options, strict=True), key=lambda pair: pair[1][0].peak)
        plans = {call.slot: tuple(each) for call, each in pairs}  # Tied calls take the largest.
        for stretch, call in zip(self.stretches, [*self.calls, None], strict=True):
            if (held := self._held(stretch)) or stretch.scratch:
                growth = stretch.growth if is_roomy else 1
                scratch = max(stretch.scratch, stretch.gap * is_roomy)
                items.append(Fixed(int(growth * held), int(growth * scratch), stretch.gradients))
            if call:
                key, number = call.slot
                gradients = call.graph.gradients + call.lingering
                items.append(Call(key, plans[call.slot], gradients, is_tied=not number))
        return StepTrace(tuple(items))

    def _held(self, stretch: Stretch) -> int:
        """Returns what a stretch keeps. With one graph, its constants can only be the batch."""
        return stretch.held + stretch.constants * (len(self.calls) > 1)


def _checked(trace: StepTrace, limit: int) -> StepPlan:
    check_step(trace, plan := divide(trace, limit), limit)
    return plan
