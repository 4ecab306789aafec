"""One compiled graph of a training step, as the ledger sees it."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tightfit_remat import Option, Plan
from tightfit_step._budget import Overhead
from tightfit_step._room import Terms

COMPILING = 3 * 5056 + 256
"""Dynamo and AOTAutograd hold three states of the CPU's generator, and a few wrapped numbers."""


@dataclass(eq=False)
class PlannedGraph:
    key: Hashable
    """The same for each compilation of the same graph."""
    plan: Plan
    is_whole: bool = False
    """Whether it is all that its step runs."""
    needs_gradient: bool = True
    gradients: int = 0
    """Bytes of the parameter gradients that it makes, and that stay."""
    terms: Terms | None = None
    """What it was planned for. None if it has only one plan."""
    dropped: tuple[int, ...] = ()
    """The positions of the inputs whose gradients its plan takes to be dropped."""
    lingering: int = 0
    """Bytes of those that stay all the same, as a weight's does that an earlier graph reads too."""
    hook_room: int | None = None
    """What its plan leaves for gradient hooks, if those run in the middle of its backward."""
    overhead: Overhead = field(default_factory=Overhead)
    waste: int = 0
    """What the plan's peak leaves for the allocator, and no prediction includes."""
    left: int = 0
    """What it holds when its backward has returned."""
    is_on_cpu: bool = False
    """If so, compiling it in the middle of a step takes some of the budget."""
    hooks: int = 0
    """What the gradient hooks of its inputs take beside `left`."""
    is_stale: bool = False
    has_run: bool = False
    tops: Mapping[int, int] = field(default_factory=dict)
    """For the position of each input that is a size, the most that its plan covers."""
    awaited: Option | None = None
    """The plan that it has a share for, if it is to be compiled again for that."""

    @property
    def peak(self) -> int:
        return max(self.plan.peak + self.unplanned, self._under_any_plan)

    @property
    def unplanned(self) -> int:
        hooks = 0 if self.hook_room is None else max(self.hooks - self.hook_room, 0)
        return self.lingering + hooks

    @property
    def is_fastest(self) -> bool:
        return self.plan.cost <= self.plan.options[0].cost

    @property
    def running(self) -> Option:
        return Option(self.peak, self.plan.held, self.plan.cost)

    def growth(self, inputs: Sequence[Any]) -> float:
        """How many times as large a batch its plan would still be used for."""
        return math.prod(max(top / max(inputs[i], 1), 1) for i, top in self.tops.items())

    def frontier(self) -> list[Option]:
        """As simulated, shifted by the error that the compiler found in the running plan."""
        plan = self.plan
        same = min(plan.options, key=lambda o: (abs(o.cost - plan.cost), abs(o.held - plan.held)))
        error, least = plan.peak + self.unplanned - same.peak, self._under_any_plan
        return [replace(option, peak=max(option.peak + error, least)) for option in plan.options]

    @property
    def _under_any_plan(self) -> int:
        compiling = COMPILING if self.is_on_cpu and not self.is_whole else 0
        return max(
            self.left + self.hooks if self.hooks and self.hook_room is None else 0, compiling
        )
