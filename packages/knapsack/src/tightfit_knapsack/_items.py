"""What the built-in 0/1 solvers share: a greedy packing, and the core that is left to search.

The core comes from reduced-cost fixing (Dembo and Hammer, 1980). Price capacity at the density
of the first item that the greedy order cannot fit. Deciding an item against that price lowers
the linear relaxation's bound by |value - price x weight|; if that drops the bound below the
greedy packing, no optimum does so. The reduction is exact, and usually leaves few items.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ._numbers import whole

Floats = NDArray[np.float64]

# Relative slack that keeps float rounding from fixing an item that an optimum needs free.
_ROUNDING = 1e-9
# Weights smaller than this share of the capacity count as equal when ranking by density.
_SMALLEST_SHARE = 1e-150


@dataclass(frozen=True)
class Items:
    """Items that each fit alone and have positive weight and value, densest first."""

    weights: Sequence[int]
    values: Floats
    capacity: int

    def worth(self, chosen: Iterable[int]) -> float:
        return math.fsum(self.values[list(chosen)])

    def load(self, chosen: Iterable[int]) -> int:
        return sum(self.weights[i] for i in chosen)

    def shares(self) -> Floats:
        """Returns each weight as a fraction of the capacity."""
        return _shares(self.weights, self.capacity)

    def filled(self, chosen: Iterable[int]) -> list[int]:
        """Returns `chosen`, plus whatever else still fits, densest first."""
        taken = set(chosen)
        room = self.capacity - self.load(taken)
        for i, weight in enumerate(self.weights):
            if weight <= room and i not in taken:
                taken.add(i)
                room -= weight
        return sorted(taken)

    def greedy(self) -> list[int]:
        """Returns a packing that is worth at least half the optimum.

        It is the better of two greedy fills: from empty, and from the most valuable item.
        """
        return max(self.filled([]), self.filled([int(self.values.argmax())]), key=self.worth)


Search = Callable[[Items], Iterable[int]]


def pack(
    weights: Sequence[float], values: Sequence[float], capacity: float, search: Search | None
) -> list[int]:
    """Settle the easy items, let `search` choose among the rest, and return the indices taken.

    The answer is never worse than the greedy packing, which is all that runs without a `search`.
    """
    sizes, room = whole(weights, capacity)
    if sum(sizes) <= room:
        return list(range(len(sizes)))
    free = [i for i, size in enumerate(sizes) if size == 0]
    useful = [i for i, size in enumerate(sizes) if 0 < size <= room and values[i] > 0]
    if sum(sizes[i] for i in useful) <= room:
        return free + useful

    gains = np.array([values[i] for i in useful], dtype=np.float64)
    density = gains / gains.max() / _shares([sizes[i] for i in useful], room)
    rank = np.argsort(-density, kind="stable")
    order = [useful[i] for i in rank.tolist()]
    items = Items([sizes[i] for i in order], gains[rank], room)

    best = items.greedy()
    if search is not None:
        best = max(_search_core(items, items.worth(best), search), best, key=items.worth)
    return free + [order[i] for i in best]


def _shares(weights: Sequence[int], capacity: int) -> Floats:
    return np.array([weight / capacity for weight in weights]).clip(min=_SMALLEST_SHARE)


def _search_core(items: Items, incumbent: float, search: Search) -> list[int]:
    scale = float(items.values.max())
    values, shares = items.values / scale, items.shares()
    misfit = bisect.bisect_right(list(itertools.accumulate(items.weights)), items.capacity)
    price = values[misfit] / shares[misfit]
    surplus = values - price * shares
    bound = price + surplus[surplus > 0].sum()
    gap = bound * (1 + _ROUNDING) - incumbent / scale

    kept: list[int] = np.flatnonzero(surplus > gap).tolist()
    room = items.capacity - items.load(kept)
    core = [i for i in np.flatnonzero(abs(surplus) <= gap).tolist() if items.weights[i] <= room]
    if items.load(core) > room:
        found = search(Items([items.weights[i] for i in core], items.values[core], room))
        core = [core[i] for i in found]
    return items.filled(kept + core)


def greedy(weights: Sequence[float], values: Sequence[float], capacity: float) -> list[int]:
    """Take items by value per weight. O(n log n), and at least half the optimum."""
    return pack(weights, values, capacity, None)
