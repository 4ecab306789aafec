"""The memory that one step may use, and whether plans made for an earlier step still serve."""

from typing import NamedTuple

_WORTH_PLANNING = 1.05
"""The room must grow by this factor before a step is compiled again to use it."""


class GradientUse(NamedTuple):
    """What autograd does with the parameters' gradients."""

    adds: bool = False
    """True if some parameters have a `.grad` already, as in a later micro-batch."""
    stepped: int = 0
    """How many parameters are updated in backward."""
    hooked: int = 0
    """How many others have a hook that runs once the gradient is stored."""


class Room(NamedTuple):
    """The bytes that are left for one step."""

    most: int | None = None
    """A step that needs more is refused. None if the budget depends on the step's own size."""
    reserved: int = 0
    """The part of `most` that plans leave free, as far as their floor allows."""
    slack: int = 0
    """The part of `reserved` that is there so that a small change needs no new plan."""
    use: GradientUse = GradientUse()

    @property
    def aim(self) -> int:
        return max((self.most or 0) - self.reserved, 0)

    def halved(self) -> "Room":
        """Returns the room with half the aim, for a graph that other graphs run beside."""
        return self._replace(reserved=self.reserved + self.aim // 2)


class PlannedFor(NamedTuple):
    """The room that a step's plans were made for, and how they turned out."""

    room: Room = Room()
    peak: int = 0
    """The highest peak of the steps that ran them. It is 0 until one has ended."""
    is_fastest: bool = True
    """True if more memory would buy no faster plans."""

    def still_fits(self, room: Room) -> bool:
        """True if a plan without a backward may run in this room. More room buys it little."""
        if room.most is None:
            return True
        is_at_floor = self.room.most is not None and self.peak > self.room.aim
        return self.peak <= (room.most if is_at_floor else min(room.aim + room.slack, room.most))

    def suits(self, room: Room) -> bool:
        """True if the plans fit in this room, and new ones would not be much faster."""
        own, peak = self.room, self.peak
        if room.most is None or room == own:
            return room.use == own.use
        aim, own_aim = max(room.most - room.reserved, 0), max((own.most or 0) - own.reserved, 0)
        if peak > own_aim and not self.is_fastest:  # These are the floor plans.
            return room.use == own.use and peak <= room.most and aim < peak * _WORTH_PLANNING
        # A plan that keeps its gradients is valid whatever becomes of them.
        is_valid = own.use == room.use or own.use == room.use._replace(adds=False)
        is_best = self.is_fastest or aim < own_aim * _WORTH_PLANNING
        fits = peak <= min(aim + room.slack, room.most)
        return (is_valid and is_best and fits) or (
            room.use == own.use and aim <= own_aim < peak <= room.most
        )
