"""What one step may use, and whether plans that were made for an earlier step still serve."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from tightfit_step._budget import Aim

_WORTH_PLANNING = 1.05
"""Room must grow by this factor before a step is compiled again to use it."""


class Fate(NamedTuple):
    """What autograd does with the parameters' gradients."""

    adds: bool = False
    """Whether some have a `.grad` already, as in a later micro-batch."""
    stepped: int = 0
    """How many are updated in backward."""
    hooked: int = 0
    """How many others have a hook that runs once the gradient is stored."""


@dataclass(frozen=True)
class Room:
    most: int | None = None
    """Above this a step is refused. None if the budget depends on the step's own size."""
    beside: int = 0
    """What is kept back from that as far as the floor allows."""
    slack: int = 0
    """The part of `beside` that is there so that a small change needs no new plan."""
    fate: Fate = field(default_factory=Fate)

    @property
    def aim(self) -> int:
        return max((self.most or 0) - self.beside, 0)


@dataclass(eq=False)
class Terms:
    """What some graphs were planned for together: one that is a whole step, or those of several."""

    room: Room
    peak: int = 0
    """The highest of their steps. It is 0 until one has ended."""
    is_fastest: bool = True
    aims: dict[Hashable, Aim] = field(default_factory=dict)

    def suit(self, room: Room) -> bool:
        own = self.room
        if room.most is None or room is own:
            return room.fate == own.fate
        if self.peak > own.aim and not self.is_fastest:  # These are the floor plans.
            is_best = room.aim < self.peak * _WORTH_PLANNING
            return room.fate == own.fate and self.peak <= room.most and is_best
        # A plan that keeps its gradients holds whatever becomes of them.
        is_valid = own.fate in (room.fate, room.fate._replace(adds=False))
        is_best = self.is_fastest or room.aim < own.aim * _WORTH_PLANNING
        fits = self.peak <= min(room.aim + room.slack, room.most)
        return (is_valid and is_best and fits) or (
            room.fate == own.fate and room.aim <= own.aim < self.peak <= room.most
        )
