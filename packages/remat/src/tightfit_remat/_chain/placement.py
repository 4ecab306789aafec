"""Chooses how many of a model's weights stay on the device, against the room for its step.

The weights come in a fixed order, and the first few stay. A weight stays if the step still has the
room at which one more byte is worth as much to the step as to that weight. That room does not
depend on the total, so a larger total never keeps fewer.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tightfit_remat._chain.choose import choose_chain, fastest_chain, lowest_chain
from tightfit_remat._chain.links import Chain

_ROOMS = 12
"""How many rooms are priced between a chain's floor and its fastest plan's peak."""


class Parcel(NamedTuple):
    """One weight, with its gradient and its optimizer state."""

    bytes: int
    cost: float
    """What one step loses if it is off the device."""


@dataclass(frozen=True, kw_only=True)
class Offloaded:
    """What a job keeps off its device, and what one update copies. Sizes are bytes."""

    weights: int
    gradients: int
    state: int
    parked: int
    """The activations of one step."""
    micro_batches: int
    """How many steps make one update."""
    fetched: int
    sent: int
    link_speed: float
    copying_seconds: float
    """By the cost model, as are the other times. The two directions run at once."""
    waiting_seconds: float
    """The part of the copying that compute does not hide."""
    seconds: float
    """The whole update, with its steps."""
    fitting_seconds: float
    """The same on a device that holds everything, with the fastest plans."""

    @property
    def host(self) -> int:
        return self.weights + self.gradients + self.state + self.parked


def room_costs(chain: Chain) -> list[tuple[int, float]]:
    """Returns some rooms from the chain's floor up, each with the cost of the step in it."""
    (floor, lowest), fastest = lowest_chain(chain), fastest_chain(chain)
    found, growth = (
        [(floor, lowest.cost), (fastest.peak, fastest.cost)],
        fastest.peak / (floor or 1),
    )
    for step in range(1, _ROOMS):
        if plan := choose_chain(chain, room := int(floor * growth ** (step / _ROOMS))):
            found.append((room, plan.cost))
    return sorted(found)


def count_kept(parcels: Sequence[Parcel], rooms: Sequence[tuple[int, float]], free: int) -> int:
    """Returns how many of the first parcels stay, if they and the step share `free` bytes."""
    for count, parcel in enumerate(parcels):
        worth = parcel.cost / parcel.bytes
        room, _ = min(rooms, key=lambda pair: pair[1] + worth * pair[0])
        if (free := free - parcel.bytes) < room:
            return count
    return len(parcels)
