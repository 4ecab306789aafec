"""One move: free a copy that lies idle across the peak, and recompute it before its next read.

Idea: recomputing it takes a chain of ops, back to values that are still alive. A longer chain
costs more, but keeps fewer of its own inputs alive across the peak. The chain is grown from the
copy's maker backward, and the length with the lowest cost for each byte freed is taken.

Guarantee: a chain has no op that must run once, and reads only copies that exist at its place.

Limits: price and bytes are estimates that look at one peak and one move. The descent evaluates the
whole schedule before it accepts a move.
"""

import heapq
from dataclasses import dataclass

import numpy as np

from tightfit_remat._arrays.costs import Floats
from tightfit_remat._arrays.lifetimes import Lifetimes
from tightfit_remat._arrays.tables import Tables

_LONGEST_CHAIN = 160
"""Ops that one move may run again: a few transformer layers, once they are decomposed."""
_SHORT_CHAIN = 24
"""A chain that frees nothing at this length is given up, unless the search is thorough."""
_LONG_TRIES = 256
"""How many of the longest chains may fail in one thorough step."""
_SMALL = 16
"""An input this many times smaller than the evicted copy is kept instead of being recomputed."""


@dataclass(frozen=True, slots=True)
class Recompute:
    price: float
    """Cost per byte freed at the peak."""
    freed: int
    position: int
    chain: tuple[int, ...]
    copies: frozenset[int]
    """The copies that it frees or relies on."""


class TableLists:
    """What a chain search reads most, as lists, which Python indexes faster than arrays."""

    def __init__(self, tables: Tables) -> None:
        self.bytes, self.once = tables.bytes.tolist(), tables.once.tolist()
        self.op_cost, self.store_cost = tables.op_cost.tolist(), tables.store_cost.tolist()
        self.fusible, self.never_saved = tables.fusible.tolist(), tables.never_saved.tolist()
        self.volatile = tables.volatile.tolist()


class Evictor:
    """The idle copies at one schedule's peak. The arrays have one entry for each."""

    def __init__(self, lifetimes: Lifetimes, lists: TableLists, is_thorough: bool) -> None:
        self._lifetimes, self._lists = lifetimes, lists
        self._long_tries = _LONG_TRIES * is_thorough
        tables, kernel = lifetimes.tables, lifetimes.kernel
        worst = int(lifetimes.profile.argmax())
        self._first, stop = np.searchsorted(kernel, (worst, worst + 1)).tolist()
        self._held = set(lifetimes.held.tolist())
        # For each copy: its last use before the peak's kernel, and its first read from there on.
        split = np.searchsorted(lifetimes.read_at, self._first)
        before = lifetimes.born.copy()
        np.maximum.at(before, lifetimes.read_copy[:split], lifetimes.read_at[:split])
        after = np.full(len(before), len(kernel))
        np.minimum.at(after, lifetimes.read_copy[split:], lifetimes.read_at[split:])
        idle = (lifetimes.born < self._first) & (after >= stop) & (after < len(kernel))
        idle &= (lifetimes.size > 0) & ~tables.once[lifetimes.sequence[lifetimes.born]]
        idle[lifetimes.held] = False
        idle[lifetimes.handed[tables.dropped]] = False  # Delaying it would keep its inputs live.
        copies = np.flatnonzero(idle)
        # A copy is made again at the start of the kernel that next reads it.
        position = np.searchsorted(kernel, kernel[after[copies]])
        # Nothing is repeated in forward once its inputs are being overwritten.
        writes = np.flatnonzero(tables.writes[lifetimes.sequence[: lifetimes.boundary]])
        if len(writes):
            position[(position > writes[0]) & (position <= lifetimes.boundary)] = writes[0]
        usable = position >= stop
        self.copies, self.position = copies[usable], position[usable]
        self.before = before[self.copies]
        reader = lifetimes.sequence[after[self.copies]]
        self.keys = lifetimes.storage[self.copies] * len(tables.reads) + reader
        """Identifies each move by its storage and reader, which stay valid in later schedules."""
        # Python indexes these about as fast as lists, and nothing is copied.
        self._born, self._last = lifetimes.born.data, lifetimes.last.data
        self._first_copy = lifetimes.first_copy.data
        self._makers = lifetimes.sequence[lifetimes.born[self.copies]]
        self._overhead = self._beside_the_chain()

    def least_prices(self) -> Floats:
        """Returns each move's price if all the inputs of its op were still live."""
        lifetimes = self._lifetimes
        cost = self._overhead + lifetimes.tables.op_cost[self._makers]
        prices: Floats = cost / lifetimes.size[self.copies]
        return prices

    def _beside_the_chain(self) -> Floats:
        """Returns the cost of storing each new copy, less what the old one no longer costs."""
        lifetimes, tables, kernel = self._lifetimes, self._lifetimes.tables, self._lifetimes.kernel
        born, makers = lifetimes.born[self.copies], self._makers
        stays_fused = kernel[self.position] == kernel[lifetimes.last[self.copies]]
        stays_fused &= tables.fusible[lifetimes.sequence[self.position]]
        stores = 1 - stays_fused.astype(int) - (kernel[self.before] == kernel[born])
        only_moves = (self.before == born) & (tables.all_makes.lengths[makers] == 1)
        only_moves &= ~tables.random[makers]
        storing: Floats = stores * tables.store_cost[lifetimes.storage[self.copies]]
        return storing - np.where(only_moves, tables.op_cost[makers], 0)

    def move(self, index: int, may_keep_longer: bool = True) -> Recompute | None:
        """Grows the chain backward an op at a time, and takes the length with the best price.

        What the chain reads and does not make is kept alive until then. With `may_keep_longer`
        off, that is allowed only where it cannot be avoided or the value is small.
        """
        lifetimes, lists, tables = self._lifetimes, self._lists, self._lifetimes.tables
        copy, position = int(self.copies[index]), int(self.position[index])
        storage, size = int(lifetimes.storage[copy]), int(lifetimes.size[copy])
        root, cost = tables.maker[storage], float(self._overhead[index])
        freed, blocked = size, 0
        seen, relied = {storage}, [copy]
        chain: list[int] = []
        # A heap of the producers that the chain lacks, latest first. Each has the bytes that
        # keeping its result would take, and whether keeping it is forbidden.
        missing: list[tuple[int, int, bool]] = [(-root, 0, False)]
        # The price, the bytes freed, and the lengths of `chain` and `relied`.
        best: tuple[float, int, int, int] | None = None
        while missing and len(chain) < (
            _LONGEST_CHAIN if best or self._long_tries else _SHORT_CHAIN
        ):
            op = -missing[0][0]
            while missing and missing[0][0] == -op:
                _, kept, barred = heapq.heappop(missing)
                freed, blocked = freed + kept, blocked - barred
            chain.append(op)
            cost += lists.op_cost[op]
            if best and cost >= best[0] * size:
                break
            for read in tables.reads[op]:
                if read in seen:
                    continue
                seen.add(read)
                source = self._first_copy[read + 1] - 1  # the latest copy before the chain
                while (born := self._born[source]) >= position:
                    source -= 1
                last, weight = self._last[source], lists.bytes[read]
                if source in self._held:
                    if not (lists.volatile[read] and last <= lifetimes.boundary < position):
                        continue
                elif last >= position:
                    relied.append(source)
                    continue
                # It is dead by then. Keeping it costs its bytes if it died before the peak.
                kept = weight if born <= self._first and last < self._first else 0
                freed -= kept
                tagged = lists.never_saved[read] and born < lifetimes.boundary < position
                if lists.once[tables.maker[read]] or (weight * _SMALL <= size and not tagged):
                    continue
                barred = tagged or not (
                    may_keep_longer and (kept or self._has_room(last, position, weight))
                )
                blocked += barred
                cost += 0.0 if lists.fusible[op] else lists.store_cost[read]
                heapq.heappush(missing, (-tables.maker[read], kept, barred))
            if freed * _SMALL > size and not blocked and (not best or cost < best[0] * freed):
                best = cost / freed, freed, len(chain), len(relied)
        if best is None:
            self._long_tries -= len(chain) == _LONGEST_CHAIN
            return None
        price, freed, ops, copies = best
        return Recompute(
            price, freed, position, tuple(sorted(chain[:ops])), frozenset(relied[:copies])
        )

    def _has_room(self, last: int, position: int, weight: int) -> bool:
        lifetimes = self._lifetimes
        span = lifetimes.profile[lifetimes.kernel[last] + 1 : lifetimes.kernel[position]]
        return not len(span) or bool(span.max() + weight < lifetimes.peak)
