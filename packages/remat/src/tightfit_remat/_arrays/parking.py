"""Brings one schedule under a ceiling by parking idle values: offloading them to the host.

Idea: walk through the step, and wherever it is over the ceiling park the idle value that is needed
last, which leaves most time to overlap its copies with compute. Then spend any spare memory on that
overlap: a value is freed only when its copy should be done, and is fetched equally early. One link
carries all copies in the order that they start, and the step waits for any copy that is late.

Guarantee: the peak is within the ceiling. Transfers lie between kernels, and none is under way
between forward and backward.

Limits: it is greedy, and the choice of values does not see the link's speed or the host's limit. A
value that is parked twice is sent twice.
"""

import heapq
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tightfit_graph import Transfer
from tightfit_remat._arrays.costs import Floats
from tightfit_remat._arrays.lifetimes import Lifetimes
from tightfit_remat._arrays.tables import Ints

_NEGLIGIBLE = 512
"""A value this many times smaller than the lowest peak that parking reaches is not worth a copy."""
_CAUTION = 2
"""Where there is room, a copy gets this many times as long as the model says that it takes."""


@dataclass(frozen=True)
class Parked:
    """The transfers of one schedule, and its figures with them."""

    rows: NDArray[np.int32]
    """For each value: its storage, and the kernels before which it is sent, freed, fetched and
    needed."""
    peak: int
    held: int
    cost: float
    waiting: float
    """The seconds that the step waits for copies."""


class Gaps:
    """The spans of kernels, from `first` up to `stop`, in which a movable copy lies idle.

    `ballast` is counted between forward and backward, as in `search_holding`.
    """

    def __init__(self, lifetimes: Lifetimes, ballast: int = 0) -> None:
        self.lifetimes, tables, kernel = lifetimes, lifetimes.tables, lifetimes.kernel
        assert tables.problem.link is not None
        self._link, self._turn = tables.problem.link, int(kernel[lifetimes.boundary])
        self._profile = lifetimes.profile.copy()
        self._profile[self._turn] += ballast
        copies = np.concatenate((np.arange(len(lifetimes.born)), lifetimes.read_copy))
        uses = kernel[np.concatenate((lifetimes.born, lifetimes.read_at))]
        order = np.lexsort((uses, copies))
        copies, uses = copies[order], uses[order]
        is_idle = (copies[1:] == copies[:-1]) & (uses[1:] > uses[:-1] + 1)
        storage = lifetimes.storage[copies[1:]]
        is_idle &= tables.movable[storage]
        gaps = np.stack([storage, uses[:-1] + 1, uses[1:], tables.bytes[storage]])[:, is_idle]
        lowest = self._without(*gaps[1:]).max()
        gaps = gaps[:, gaps[3] * _NEGLIGIBLE > lowest]
        self.storage, self.first, self.stop, self.size = gaps[:, np.argsort(gaps[1], kind="stable")]
        self.peak = int(self._profile.max())
        self.floor = max(
            int(self._without(self.first, self.stop, self.size).max()), self.peak - self._link.room
        )

    @cached_property
    def _clock(self) -> Floats:
        """The seconds before each kernel, if the step never waits."""
        lifetimes = self.lifetimes
        seconds = np.bincount(lifetimes.kernel, lifetimes.tables.op_seconds[lifetimes.sequence])
        return np.concatenate(([0], np.cumsum(seconds)))

    def least_cost(self, ceiling: int) -> float:
        """Returns a lower bound: the excess must be sent before the peak, and fetched after."""
        if ceiling < self.floor:
            return math.inf
        worst, clock = int(self._profile.argmax()), self._clock
        copying = max(self.peak - ceiling, 0) / self._link.speed
        waiting = max(copying - clock[worst], 0) + max(copying - clock[-1] + clock[worst + 1], 0)
        return float(self.lifetimes.cost + waiting * self.lifetimes.tables.cost_of_a_second)

    def park(self, ceiling: int) -> Parked | None:
        """Returns transfers for `floor <= ceiling < peak`, or None if the host lacks room."""
        chosen, room = self._choose(ceiling)
        storage, first, stop, size = (
            each[chosen] for each in (self.storage, self.first, self.stop, self.size)
        )
        if (self._profile - self._without(first - 1, stop, size)).max() > self._link.room:
            return None
        freed, fetched = self._windows(first, stop, size, room)
        rows = np.stack([storage, first, freed, fetched, stop], axis=1).astype(np.int32)
        lifetimes, tables = self.lifetimes, self.lifetimes.tables
        waiting = self._waiting(rows, size / self._link.speed)
        cost = waiting * tables.cost_of_a_second + tables.transfer_cost[storage].sum()
        relieved = relief(lifetimes, rows)
        peak, held = (lifetimes.profile - relieved).max(), relieved[self._turn]
        held = lifetimes.held_bytes - held
        return Parked(rows, int(peak), int(held), float(lifetimes.cost + cost), waiting)

    def _without(self, first: Ints, stop: Ints, size: Ints) -> Ints:
        return self._profile - _summed(first, stop, size, len(self._profile))

    def _choose(self, ceiling: int) -> tuple[Ints, Ints]:
        """Returns the gaps to park, in order, and the memory then spare during each kernel."""
        first, stop, size = self.first.tolist(), self.stop.tolist(), self.size.tolist()
        idle: list[tuple[int, int]] = []  # a heap, with the value that is needed last on top
        away: list[tuple[int, int]] = []  # a heap, with the value that is needed first on top
        chosen, freed, seen = [], 0, 0
        over = np.flatnonzero(self._profile > ceiling)
        for now, excess in zip(
            over.tolist(), (self._profile[over] - ceiling).tolist(), strict=True
        ):
            while away and away[0][0] <= now:
                freed -= heapq.heappop(away)[1]
            while seen < len(first) and first[seen] <= now:
                heapq.heappush(idle, (-stop[seen], seen))
                seen += 1
            while freed < excess:
                chosen.append(gap := heapq.heappop(idle)[1])
                heapq.heappush(away, (stop[gap], size[gap]))
                freed += size[gap]
        room = ceiling - self._without(self.first[chosen], self.stop[chosen], self.size[chosen])
        needed = []
        for gap in reversed(chosen):  # A later, larger gap may have made this one unnecessary.
            if (span := room[first[gap] : stop[gap]]).min() >= size[gap]:
                span -= size[gap]
            else:
                needed.append(gap)
        return np.sort(needed), room

    def _windows(self, first: Ints, stop: Ints, size: Ints, room: Ints) -> tuple[Ints, Ints]:
        """Returns the kernels before which each value is freed and fetched. Uses up `room`."""
        clock, seconds = self._clock, _CAUTION * size / self._link.speed
        crosses = (first <= self._turn) & (self._turn < stop)
        middle = np.searchsorted(clock, (clock[first] + clock[stop]) / 2).clip(first, stop - 1)
        middle[crosses] = self._turn
        freed = np.searchsorted(clock, _done(clock[first], seconds)).clip(first, middle)
        last_first = np.argsort(-stop, kind="stable")  # Fetching is sending, backward in time.
        start = np.empty_like(seconds)
        start[last_first] = -_done(-clock[stop[last_first]], seconds[last_first])
        fetched = (np.searchsorted(clock, start, "right") - 1).clip(middle + 1, stop)
        # The link serves the oldest first, so the room goes to those that it comes to last.
        for i in reversed(range(len(first))):
            freed[i] = first[i] + _take(room[first[i] : freed[i]], size[i])
        for i in last_first[::-1].tolist():
            fetched[i] = stop[i] - _take(room[fetched[i] : stop[i]][::-1], size[i])
        return freed, fetched

    def _waiting(self, rows: NDArray[np.int32], seconds: Floats) -> float:
        kernels = rows[:, 1:].ravel()  # Four events for each: a start and a wait, twice.
        order = np.lexsort((np.arange(len(kernels)) % 4, kernels))
        waited = link_is_free = 0.0
        done, lasts = [0.0] * len(rows), seconds.tolist()
        for event, now in zip(order.tolist(), self._clock[kernels[order]].tolist(), strict=True):
            if event % 2:
                waited = max(waited, done[event // 4] - now)
            else:
                link_is_free = max(link_is_free, now + waited) + lasts[event // 4]
                done[event // 4] = link_is_free
        return waited


def relief(lifetimes: Lifetimes, rows: NDArray[np.int32]) -> Ints:
    """Returns the bytes that parking frees on the device during each kernel."""
    sizes = lifetimes.tables.bytes[rows[:, 0]]
    return _summed(rows[:, 2], rows[:, 3], sizes, len(lifetimes.profile))


def transfers(lifetimes: Lifetimes, rows: NDArray[np.int32]) -> tuple[Transfer, ...]:
    starts = np.searchsorted(lifetimes.kernel, rows[:, 1:])
    positions = starts - 1 - (starts > lifetimes.boundary)  # less the marks before them
    return tuple(map(Transfer, rows[:, 0].tolist(), *positions.T.tolist()))


def _summed(first: NDArray[np.integer], stop: NDArray[np.integer], size: Ints, count: int) -> Ints:
    changes = np.zeros(count + 1, np.int64)
    np.add.at(changes, first, size)
    np.subtract.at(changes, stop, size)
    return np.cumsum(changes[:-1])


def _done(starts: Floats, seconds: Floats) -> Floats:
    """Returns the time at which each copy in a queue ends."""
    ends = np.cumsum(seconds)
    done: Floats = ends + np.maximum.accumulate(starts - ends + seconds)
    return done


def _take(room: Ints, size: int) -> int:
    """Subtracts `size` from the leading kernels that have that much room. Returns their count."""
    is_short = room < size
    count = int(is_short.argmax()) if is_short.any() else len(room)
    room[:count] -= size
    return count
