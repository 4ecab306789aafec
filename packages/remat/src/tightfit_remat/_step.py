"""A training step of several graphs as plain data. Sizes are bytes.

Forwards run in the order of the items, and backwards in reverse.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Option:
    """One plan of one graph. `cost` is in its cost model's unit."""

    peak: int
    held: int
    """The bytes kept from its forward until its backward: saved activations and outputs."""
    cost: float


@dataclass(frozen=True)
class Aim:
    """How much memory a graph may use: the arguments of `plan` that have these names."""

    budget: int | Literal["min"] | None = None
    fraction: float | None = None
    most_held: int | None = None
    beside: int = 0


@dataclass(frozen=True)
class Call:
    """One call of a compiled graph."""

    graph: Hashable
    options: tuple[Option, ...]
    """The plans that it may run. The first is compiled already, and the others are not."""
    gradients: int = 0
    """The bytes of parameter gradients that stay allocated after its backward."""
    is_tied: bool = False
    """True if it must run the same plan as the other tied calls of its graph."""


@dataclass(frozen=True)
class Fixed:
    """A part of the step that has no choice of plan, such as uncompiled code."""

    held: int = 0
    scratch: int = 0
    """The temporaries that it needs on top of `held` while it runs."""
    gradients: int = 0


@dataclass(frozen=True)
class StepTrace:
    """Everything that one step runs, in order."""

    items: tuple[Call | Fixed, ...]


@dataclass(frozen=True)
class StepPlan:
    """For each `Call` of a trace: the option chosen, and the aim to plan its graph for."""

    options: tuple[Option, ...]
    aims: tuple[Aim, ...]
    peak: int


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """What a job holds on its device apart from the step's own tensors, as a step begins."""

    total: int | None = None
    """The most that the job may hold, if it was given a total or `auto`."""
    margin: int = 0
    """The part of the total that is left for the allocator's overhead."""
    parameters: int = 0
    buffers: int = 0
    batch: int = 0
    """The call's arguments, with the earlier batches and results that the script still holds."""
    other: int = 0
    """Other GPU tensors, a distributed engine's, and activations saved by an earlier forward."""
    optimizer: str = ""
    """The classes of the optimizers that have been named or seen."""
    state: int = 0
    """The state of those optimizers, whether it exists yet or not."""
    assumed_state: int = 0
    """AdamW's state, for the parameters whose optimizer is not known."""
    gradients: int = 0
    """A whole set of gradients, less those that are applied and freed during backward."""
    accumulated: int = 0
    """The gradients of earlier micro-batches."""
    update: int = 0
    """The optimizer's temporaries."""

    def outside_budget(self, accumulated: int) -> int:
        """Returns how much of `accumulated` gradients the step's budget does not cover.

        A budget that the user gives covers them. A total sets them aside, and the step's budget is
        what it then leaves.
        """
        return 0 if self.total is None else accumulated
