"""One move: free a copy that lies idle across the peak, and make it again before its next read."""

import heapq
from dataclasses import dataclass

import numpy as np

from tightfit_remat._costs import Floats
from tightfit_remat._layout import Layout
from tightfit_remat._tables import Tables

_LONGEST_CHAIN = 160
_SHORT_CHAIN = 24
"""A chain that frees nothing at this length is given up, unless the search is thorough."""
_LONG_TRIES = 256
"""How many of the longest chains may fail in one thorough step."""
_SMALL = 16
"""An input this many times smaller than the evicted copy is kept instead of being made again."""


@dataclass(frozen=True, slots=True)
class Move:
    price: float
    """Cost per byte freed at the peak."""
    freed: int
    position: int
    chain: tuple[int, ...]
    copies: frozenset[int]
    """The copies that it frees or relies on."""


class Facts:
    """What a chain search reads most, as lists, which Python indexes faster than arrays."""

    def __init__(self, tables: Tables) -> None:
        self.bytes, self.once = tables.bytes.tolist(), tables.once.tolist()
        self.op_cost, self.store_cost = tables.op_cost.tolist(), tables.store_cost.tolist()
        self.fusible, self.never_saved = tables.fusible.tolist(), tables.never_saved.tolist()
        self.volatile = tables.volatile.tolist()


class Evictor:
    """The idle copies at one layout's peak. The arrays have one entry for each."""

    def __init__(self, layout: Layout, facts: Facts, is_thorough: bool) -> None:
        self._layout, self._facts = layout, facts
        self._long_tries = _LONG_TRIES * is_thorough
        tables, kernel = layout.tables, layout.kernel
        worst = int(layout.profile.argmax())
        self._first, stop = np.searchsorted(kernel, (worst, worst + 1)).tolist()
        self._held = set(layout.held.tolist())
        split = np.searchsorted(layout.read_at, self._first)
        before = layout.born.copy()
        np.maximum.at(before, layout.read_copy[:split], layout.read_at[:split])
        after = np.full(len(before), len(kernel))
        np.minimum.at(after, layout.read_copy[split:], layout.read_at[split:])
        idle = (layout.born < self._first) & (after >= stop) & (after < len(kernel))
        idle &= (layout.size > 0) & ~tables.once[layout.sequence[layout.born]]
        idle[layout.held] = False
        copies = np.flatnonzero(idle)
        position = np.searchsorted(kernel, kernel[after[copies]])
        # Nothing is repeated in forward once its inputs are being overwritten.
        writes = np.flatnonzero(tables.writes[layout.sequence[: layout.turn]])
        if len(writes):
            position[(position > writes[0]) & (position <= layout.turn)] = writes[0]
        usable = position >= stop
        self.copies, self.position = copies[usable], position[usable]
        self.before = before[self.copies]
        reader = layout.sequence[after[self.copies]]
        self.keys = layout.storage[self.copies] * len(tables.reads) + reader
        """Names a move in a way that outlasts the layout."""
        # Python indexes these about as fast as lists, and nothing is copied.
        self._born, self._last = layout.born.data, layout.last.data
        self._first_copy = layout.first_copy.data
        self._makers = layout.sequence[layout.born[self.copies]]
        self._overhead = self._beside_the_chain()

    def least_prices(self) -> Floats:
        """What each move would cost if all that its op reads were at hand."""
        layout = self._layout
        cost = self._overhead + layout.tables.op_cost[self._makers]
        prices: Floats = cost / layout.size[self.copies]
        return prices

    def _beside_the_chain(self) -> Floats:
        """Storing the new copy, less whatever the old one no longer costs."""
        layout, tables, kernel = self._layout, self._layout.tables, self._layout.kernel
        born, makers = layout.born[self.copies], self._makers
        stays_fused = kernel[self.position] == kernel[layout.last[self.copies]]
        stays_fused &= tables.fusible[layout.sequence[self.position]]
        stores = 1 - stays_fused.astype(int) - (kernel[self.before] == kernel[born])
        only_moves = (self.before == born) & (tables.all_makes.lengths[makers] == 1)
        only_moves &= ~tables.random[makers]
        storing: Floats = stores * tables.store_cost[layout.storage[self.copies]]
        return storing - np.where(only_moves, tables.op_cost[makers], 0)

    def move(self, index: int, stretch: bool = True) -> Move | None:
        """Grows the chain backward an op at a time, and takes the length with the best price.

        What the chain reads and does not make is kept alive until then. With `stretch` off, that
        is allowed only where it cannot be avoided or the value is small.
        """
        layout, facts, tables = self._layout, self._facts, self._layout.tables
        copy, position = int(self.copies[index]), int(self.position[index])
        storage, size = int(layout.storage[copy]), int(layout.size[copy])
        root, cost = tables.maker[storage], float(self._overhead[index])
        freed, blocked = size, 0
        seen, relied = {storage}, [copy]
        chain: list[int] = []
        # Latest maker first.
        # With each: the bytes that keeping it takes, and whether that is barred.
        missing: list[tuple[int, int, bool]] = [(-root, 0, False)]
        best: tuple[float, int, int, int] | None = None
        while missing and len(chain) < (
            _LONGEST_CHAIN if best or self._long_tries else _SHORT_CHAIN
        ):
            op = -missing[0][0]
            while missing and missing[0][0] == -op:
                _, kept, barred = heapq.heappop(missing)
                freed, blocked = freed + kept, blocked - barred
            chain.append(op)
            cost += facts.op_cost[op]
            if best and cost >= best[0] * size:
                break
            for read in tables.reads[op]:
                if read in seen:
                    continue
                seen.add(read)
                source = self._first_copy[read + 1] - 1
                while (born := self._born[source]) >= position:
                    source -= 1
                last, weight = self._last[source], facts.bytes[read]
                if source in self._held:
                    if not (facts.volatile[read] and last <= layout.turn < position):
                        continue
                elif last >= position:
                    relied.append(source)
                    continue
                kept = weight if born <= self._first and last < self._first else 0
                freed -= kept
                tagged = facts.never_saved[read] and born < layout.turn < position
                if facts.once[tables.maker[read]] or (weight * _SMALL <= size and not tagged):
                    continue
                barred = tagged or not (
                    stretch and (kept or self._has_room(last, position, weight))
                )
                blocked += barred
                cost += 0.0 if facts.fusible[op] else facts.store_cost[read]
                heapq.heappush(missing, (-tables.maker[read], kept, barred))
            if freed * _SMALL > size and not blocked and (not best or cost < best[0] * freed):
                best = cost / freed, freed, len(chain), len(relied)
        if best is None:
            self._long_tries -= len(chain) == _LONGEST_CHAIN
            return None
        price, freed, ops, copies = best
        return Move(price, freed, position, tuple(sorted(chain[:ops])), frozenset(relied[:copies]))

    def _has_room(self, last: int, position: int, weight: int) -> bool:
        layout = self._layout
        span = layout.profile[layout.kernel[last] + 1 : layout.kernel[position]]
        return not len(span) or bool(span.max() + weight < layout.peak)
