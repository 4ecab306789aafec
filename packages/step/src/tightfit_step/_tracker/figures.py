"""What a tracker tells of its latest training step."""

from dataclasses import dataclass

from tightfit_remat import Footprint
from tightfit_step._divide.graph import PlannedGraph


@dataclass(frozen=True, kw_only=True)
class Figures:
    """The latest training step, in bytes."""

    calls: tuple[PlannedGraph, ...]
    """The graph that each of its calls ran."""
    budget: int | None
    room: int | None
    """The most that a step may hold before it is refused, unless that depends on its own size."""
    peak: int
    uncompiled: int
    """What code outside the graphs keeps for backward."""
    hooks: int
    """The most that the gradient hooks of one call take."""
    is_settled: bool
    """True if the same step would run the same plans again."""
    footprint: Footprint
    engine: int
    """What a distributed engine holds during the step."""
    parameters: int
    """The parameters that the graphs read, on any device."""
    trained: int
    allocator: str | None = None
    """On a card: the kind of segments that torch's allocator uses, and its two peaks so far."""
    allocated: int | None = None
    reserved: int | None = None
