"""Lowers a schedule's peak step by step, always by the cheapest bytes on offer.

The path depends on no budget, so every budget is answered from the same sequence of plans.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tightfit_remat._costs import Floats
from tightfit_remat._evict import Evictor, Facts, Move
from tightfit_remat._layout import Layout

_STRIDE = 0.004
"""Moves are made together until they free this share of the peak."""
_REVIEW = 0.05
"""Each time the peak has fallen by this share, old prices and old moves are questioned."""
_DOUBT = 0.8
"""Lowering a stored price gets it checked again sooner."""
_LEAP = 0.03
"""A move that frees this share of the peak may make several smaller ones needless."""
_NEAR_PEAK = 0.02
_TRIES = 6
_PATIENCE = 5
"""How many moves in a row may raise the peak before the descent gives up."""


@dataclass(frozen=True)
class Limits:
    flops: float
    length: float
    haste: float
    """Widens strides and the gaps between reviews, for a graph so large that each step is slow."""


class Descent:
    def __init__(self, facts: Facts, limits: Limits) -> None:
        self.trials = 0
        """Schedules evaluated so far: the unit of planning effort."""
        self._facts, self._limits = facts, limits
        self._prices: dict[int, float] = {}

    def walk(self, layout: Layout) -> Iterator[Layout]:
        self._prices.clear()
        lowest, reviewed, climbs = _height(layout), layout.peak, 0
        while climbs <= _PATIENCE:
            yield layout
            lower, higher = self._step(layout, is_thorough=False)
            if lower is None:
                self._prices.clear()
                lower, higher = self._step(layout, is_thorough=True)
            following = lower or higher
            if following is None:
                return
            if following.peak < layout.peak * (1 - _LEAP):
                yield self.restored(following, layout.peak - 1)
            layout, climbs = following, climbs + (lower is None)
            if _height(layout) < lowest:
                lowest, climbs = _height(layout), 0
            if layout.peak < reviewed * (1 - _REVIEW * self._limits.haste):
                yield layout
                layout, reviewed = self.restored(layout, layout.peak), layout.peak
                known = self._prices.items()
                self._prices = {key: price * _DOUBT for key, price in known if 0 < price < np.inf}

    def restored(self, layout: Layout, ceiling: int) -> Layout:
        """Takes back the recomputations that a peak of `ceiling` does not need, dearest first."""
        tables = layout.tables
        for _ in range(_TRIES):
            kernel, room = layout.kernel, ceiling - layout.profile
            again = np.flatnonzero(layout.storage[1:] == layout.storage[:-1]) + 1
            again = again[layout.last[again] > layout.born[again]]
            first, stop = kernel[layout.last[again - 1]] + 1, kernel[layout.born[again]]
            worst = int(room.argmin())
            clear = (worst < first) | (worst >= stop)
            clear |= tables.bytes[layout.storage[again]] <= room[worst]
            again, first, stop = again[clear], first[clear], stop[clear]
            gain = tables.op_cost[layout.sequence[layout.born[again]]]
            gain = (
                gain
                + np.where(layout.size[again] > 0, 1, -1) * tables.store_cost[layout.storage[again]]
            )
            size = tables.bytes[layout.storage[again]]
            chosen = []
            for i in np.argsort(-gain / np.maximum(size, 1), kind="stable").tolist():
                span = room[first[i] : stop[i]]
                if gain[i] > 0 and (not len(span) or span.min() >= size[i]):
                    span -= size[i]
                    chosen.append(int(layout.born[again[i]]))
            better = self._without(layout, chosen, ceiling)
            if better is layout:
                break
            layout = better
        return layout

    def _without(self, layout: Layout, positions: list[int], ceiling: int) -> Layout:
        """Drops as many of the runs as a few halvings show to be safe."""
        best = layout
        dropped: list[int] = []
        groups, tries = [positions], 0
        while groups and positions and tries < 2 * _TRIES:
            group, tries = groups.pop(0), tries + 1
            trial = self._evaluate(layout, np.delete(layout.sequence, dropped + group))
            if trial and trial.peak <= ceiling and trial.cost < best.cost:
                best, dropped = trial, dropped + group
            elif len(group) > 1:
                groups += [group[: len(group) // 2], group[len(group) // 2 :]]
        return best

    def _step(self, layout: Layout, is_thorough: bool) -> tuple[Layout | None, Layout | None]:
        """A layout with a lower peak, or failing that the least bad way to move the peak."""
        evictor = Evictor(layout, self._facts, is_thorough)
        keys = evictor.keys.tolist()
        prices = list(map(self._prices.get, keys, evictor.least_prices().tolist()))
        reach = _reach(layout, evictor)
        ranks = _rank(np.array(prices), reach)
        higher = None
        for attempt in range(_TRIES):
            wanted = 0 if attempt else layout.peak * _STRIDE * self._limits.haste
            batch = self._batch(evictor, ranks, reach, wanted)
            if not batch:
                break
            leader = next(iter(batch))
            options = [list(batch.values())]
            options += [[batch[leader]]] if len(batch) > 1 else []
            if (strict := evictor.move(leader, stretch=False)) not in (None, batch[leader]):
                options.append([strict] if strict else [])
            for moves in options:
                trial = self._apply(layout, moves)
                if trial and _height(trial) < _height(layout):
                    return trial, None
                if trial and trial.peak > layout.peak and (not higher or trial.peak < higher.peak):
                    higher = trial
            ranks[leader] = self._prices[keys[leader]] = np.inf
        return None, higher

    def _batch(
        self, evictor: Evictor, ranks: Floats, reach: Floats, wanted: float
    ) -> dict[int, Move]:
        """The best moves that do not depend on each other. A stored price is checked before use."""
        batch: dict[int, Move] = {}
        fresh: dict[int, Move | None] = {}
        evicted: set[int] = set()
        relied: set[int] = set()
        open_ranks = ranks.copy()
        while len(ranks) and np.isfinite(open_ranks[index := int(open_ranks.argmin())]):
            if index not in fresh:
                move = fresh[index] = self._price(evictor, index)
                price, near = move.price if move else np.inf, reach[index]
                ranks[index] = open_ranks[index] = price / near if price > 0 else price - near
                continue
            move, copy = fresh[index], int(evictor.copies[index])
            open_ranks[index] = np.inf
            if move and copy not in relied and evicted.isdisjoint(move.copies):
                batch[index] = move
                evicted.add(copy)
                relied |= move.copies
                if (wanted := wanted - move.freed) <= 0:
                    break
        return batch

    def _price(self, evictor: Evictor, index: int) -> Move | None:
        move = evictor.move(index)
        self._prices[int(evictor.keys[index])] = move.price if move else np.inf
        return move

    def _apply(self, layout: Layout, moves: list[Move]) -> Layout | None:
        runs = sorted({(move.position, op) for move in moves for op in move.chain})
        positions, ops = zip(*runs, strict=True)
        return self._evaluate(layout, np.insert(layout.sequence, positions, ops))

    def _evaluate(self, layout: Layout, sequence: np.ndarray) -> Layout | None:
        self.trials += 1
        trial = Layout(layout.tables, sequence).pruned()
        if len(trial.sequence) > self._limits.length or trial.flops > self._limits.flops:
            return None
        return None if layout.tables.never_saved[trial.saved].any() else trial


def _height(layout: Layout) -> tuple[int, int]:
    return layout.peak, int(np.count_nonzero(layout.profile == layout.peak))


def _reach(layout: Layout, evictor: Evictor) -> Floats:
    """The share of the kernels near the peak that each move would lower."""
    pressure = np.exp((layout.profile - layout.peak) / (_NEAR_PEAK * layout.peak + 1))
    total = np.concatenate(([0], np.cumsum(pressure + 1e-6)))
    first, stop = layout.kernel[evictor.before] + 1, layout.kernel[evictor.position]
    reach: Floats = np.maximum(total[stop] - total[first], 1e-9) / total[-1]
    return reach


def _rank(price: Floats, reach: Floats) -> Floats:
    return np.where(price > 0, price / reach, price - reach)
