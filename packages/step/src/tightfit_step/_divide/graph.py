"""A compiled graph with its plan, and one call of it."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tightfit_remat import Aim, Option, Plan
from tightfit_step._budget import Overhead
from tightfit_step._divide.room import PlannedFor

COMPILING = 3 * 5056 + 256
"""Dynamo and AOTAutograd hold three states of the CPU's generator, and a few wrapped numbers."""

Slot = tuple[Hashable, int]
"""A call's place in its step: its graph's key, and which call of that graph it is, from 1.

All the calls of a graph that must run one plan have the number 0.
"""


@dataclass(frozen=True, eq=False)
class PlannedGraph:
    """One compilation of a graph, for one plan. Sizes are bytes."""

    key: Hashable
    """The same for each compilation of the same graph."""
    plan: Plan
    is_whole: bool = False
    """True if it is all that its step runs."""
    needs_gradient: bool = True
    gradients: int = 0
    """The parameters' gradients that it makes, and that stay."""
    dropped: tuple[int, ...] = ()
    """The positions of the inputs whose gradients its plan expects autograd to free at once."""
    hook_room: int | None = None
    """What its plan leaves for gradient hooks, if those run in the middle of its backward."""
    overhead: Overhead = field(default_factory=Overhead)
    waste: int = 0
    """What the plan's peak leaves for the allocator, and no prediction includes."""
    left: int = 0
    """What it holds when its backward has returned."""
    working: int | None = None
    """The most that its backward adds to what it holds, if each gradient is freed as it is made."""
    is_on_cpu: bool = False
    """If so, compiling it in the middle of a step takes some of the budget."""
    tops: Mapping[int, int] = field(default_factory=dict)
    """For the position of each input that is a size, the most that its plan covers."""
    is_tied: bool = False
    """True if a further plan costs a new trace, so that all its calls should share one."""
    planned_for: PlannedFor | None = None
    """Set by `Tracker.register`, as `aim` is. None if the graph has only one plan."""
    aim: Aim | None = None

    @property
    def is_at_floor(self) -> bool:
        return self.plan.cost == self.plan.options[-1].cost

    def growth(self, inputs: Sequence[Any]) -> float:
        """Returns how many times as large a batch its plan would still be used for."""
        return math.prod(max(top / max(inputs[i], 1), 1) for i, top in self.tops.items())


class GraphCall(NamedTuple):
    """One call of a graph, with the memory that was seen to come on top of its plan."""

    graph: PlannedGraph
    slot: Slot
    lingering: int = 0
    """The gradients among `graph.dropped` that stay, as when an earlier graph reads the weight."""
    hooks: int = 0
    """What the gradient hooks of its inputs take."""

    @property
    def unplanned(self) -> int:
        room = self.graph.hook_room
        return self.lingering + (0 if room is None else max(self.hooks - room, 0))

    @property
    def peak(self) -> int:
        return max(self.graph.plan.peak + self.unplanned, self._under_any_plan)

    @property
    def running(self) -> Option:
        return Option(self.peak, self.graph.plan.held, self.graph.plan.cost)

    def frontier(self) -> list[Option]:
        """Returns the simulated plans, shifted by the error that the compiler found in this one."""
        plan = self.graph.plan
        same = min(plan.options, key=lambda o: (abs(o.cost - plan.cost), abs(o.held - plan.held)))
        error, least = plan.peak + self.unplanned - same.peak, self._under_any_plan
        return [replace(option, peak=max(option.peak + error, least)) for option in plan.options]

    @property
    def _under_any_plan(self) -> int:
        graph = self.graph
        after_backward = graph.left + self.hooks if self.hooks and graph.hook_room is None else 0
        return max(after_backward, COMPILING if graph.is_on_cpu and not graph.is_whole else 0)
