"""Lowers a schedule's peak step by step, always freeing the bytes that cost least to recompute.

Idea: at the kernel where memory peaks, some values lie idle until a later read. `evict` prices
dropping each and computing it again. The descent applies the cheapest, favouring those that also
lower other kernels near the peak, and repeats. Prices are remembered and checked only when about to
be used. Now and then it takes back recomputations that later ones have made needless.

Guarantee: every schedule yielded is valid and within `Limits`. The path depends on no budget, so
all budgets are answered from one sequence of plans.

Limits: it is greedy. It may climb a few times to leave a local minimum, and then stops, which need
not be at the lowest peak that exists. It never reorders the first runs of ops.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tightfit_remat._arrays.costs import Floats
from tightfit_remat._arrays.lifetimes import Lifetimes
from tightfit_remat._policies.peak.evict import Evictor, Recompute, TableLists

_STRIDE = 0.004
"""Moves are made together until they free this share of the peak: the frontier's spacing."""
_REVIEW = 0.05
"""Each time the peak has fallen by this share, stored prices and earlier moves are reviewed."""
_PRICE_DECAY = 0.8
"""Lowering a stored price gets it checked again sooner."""
_LARGE_MOVE = 0.03
"""A move that frees this share of the peak may make several smaller ones needless."""
_NEAR_PEAK = 0.02
"""A kernel this share below the peak counts 1/e as much as one at it: it is next to be lowered."""
_TRIES = 6
"""Attempts at one thing before the search goes on. Each costs a pass over the whole schedule."""
_PATIENCE = 5
"""How many moves in a row may raise the peak before the descent gives up."""


@dataclass(frozen=True)
class Limits:
    flops: float
    length: float
    """The most runs of ops, which bounds the work of evaluating and of compiling a schedule."""
    stride_scale: float
    """Widens strides and the gaps between reviews, for a graph so large that each step is slow."""


class Descent:
    def __init__(self, lists: TableLists, limits: Limits) -> None:
        self.trials = 0
        """Schedules evaluated so far: the unit of planning effort."""
        self._lists, self._limits = lists, limits
        self._prices: dict[int, float] = {}

    def walk(self, lifetimes: Lifetimes) -> Iterator[Lifetimes]:
        self._prices.clear()
        # `climbs` counts the steps since the lowest peak that did not lower it.
        lowest, reviewed, climbs = _peak_and_width(lifetimes), lifetimes.peak, 0
        while climbs <= _PATIENCE:
            yield lifetimes
            lower, higher = self._lower_once(lifetimes, is_thorough=False)
            if lower is None:
                self._prices.clear()
                lower, higher = self._lower_once(lifetimes, is_thorough=True)
            following = lower or higher
            if following is None:
                return
            if following.peak < lifetimes.peak * (1 - _LARGE_MOVE):
                yield self.without_needless_runs(following, lifetimes.peak - 1)
            lifetimes, climbs = following, climbs + (lower is None)
            if _peak_and_width(lifetimes) < lowest:
                lowest, climbs = _peak_and_width(lifetimes), 0
            if lifetimes.peak < reviewed * (1 - _REVIEW * self._limits.stride_scale):
                yield lifetimes
                lifetimes, reviewed = (
                    self.without_needless_runs(lifetimes, lifetimes.peak),
                    lifetimes.peak,
                )
                known = self._prices.items()
                self._prices = {
                    key: price * _PRICE_DECAY for key, price in known if 0 < price < np.inf
                }

    def without_needless_runs(self, lifetimes: Lifetimes, ceiling: int) -> Lifetimes:
        """Undoes the recomputations that a peak of `ceiling` does not need, costliest first."""
        tables = lifetimes.tables
        for _ in range(_TRIES):
            kernel, room = lifetimes.kernel, ceiling - lifetimes.profile
            # Each copy that repeats the one before it, and the kernels between the two. Dropping
            # its run keeps the earlier copy alive through those.
            again = np.flatnonzero(lifetimes.storage[1:] == lifetimes.storage[:-1]) + 1
            again = again[lifetimes.last[again] > lifetimes.born[again]]
            first, stop = kernel[lifetimes.last[again - 1]] + 1, kernel[lifetimes.born[again]]
            worst = int(room.argmin())
            clear = (worst < first) | (worst >= stop)
            clear |= tables.bytes[lifetimes.storage[again]] <= room[worst]
            again, first, stop = again[clear], first[clear], stop[clear]
            gain = tables.op_cost[lifetimes.sequence[lifetimes.born[again]]]
            gain = (
                gain
                + np.where(lifetimes.size[again] > 0, 1, -1)
                * tables.store_cost[lifetimes.storage[again]]
            )
            size = tables.bytes[lifetimes.storage[again]]
            chosen = []
            for i in np.argsort(-gain / np.maximum(size, 1), kind="stable").tolist():
                span = room[first[i] : stop[i]]
                if gain[i] > 0 and (not len(span) or span.min() >= size[i]):
                    span -= size[i]
                    chosen.append(int(lifetimes.born[again[i]]))
            better = self._without(lifetimes, chosen, ceiling)
            if better is lifetimes:
                break
            lifetimes = better
        return lifetimes

    def _without(self, lifetimes: Lifetimes, positions: list[int], ceiling: int) -> Lifetimes:
        """Drops as many of the runs as stay within `ceiling`, halving any group that does not."""
        best = lifetimes
        dropped: list[int] = []
        groups, tries = [positions], 0
        while groups and positions and tries < 2 * _TRIES:
            group, tries = groups.pop(0), tries + 1
            trial = self._evaluate(lifetimes, np.delete(lifetimes.sequence, dropped + group))
            if trial and trial.peak <= ceiling and trial.cost < best.cost:
                best, dropped = trial, dropped + group
            elif len(group) > 1:
                groups += [group[: len(group) // 2], group[len(group) // 2 :]]
        return best

    def _lower_once(
        self, lifetimes: Lifetimes, is_thorough: bool
    ) -> tuple[Lifetimes | None, Lifetimes | None]:
        """Returns (a schedule with a lower peak, None), or else (None, the least bad move)."""
        evictor = Evictor(lifetimes, self._lists, is_thorough)
        keys = evictor.keys.tolist()
        prices = list(map(self._prices.get, keys, evictor.least_prices().tolist()))
        reach = _reach(lifetimes, evictor)
        ranks = _rank(np.array(prices), reach)
        higher = None
        for attempt in range(_TRIES):
            wanted = 0 if attempt else lifetimes.peak * _STRIDE * self._limits.stride_scale
            batch = self._batch(evictor, ranks, reach, wanted)
            if not batch:
                break
            leader = next(iter(batch))
            options = [list(batch.values())]
            options += [[batch[leader]]] if len(batch) > 1 else []
            if (strict := evictor.move(leader, may_keep_longer=False)) not in (None, batch[leader]):
                options.append([strict] if strict else [])
            for moves in options:
                trial = self._apply(lifetimes, moves)
                if trial and _peak_and_width(trial) < _peak_and_width(lifetimes):
                    return trial, None
                if (
                    trial
                    and trial.peak > lifetimes.peak
                    and (not higher or trial.peak < higher.peak)
                ):
                    higher = trial
            ranks[leader] = self._prices[keys[leader]] = np.inf
        return None, higher

    def _batch(
        self, evictor: Evictor, ranks: Floats, reach: Floats, wanted: float
    ) -> dict[int, Recompute]:
        """Returns the best moves that are independent of each other, checking stored prices."""
        batch: dict[int, Recompute] = {}
        fresh: dict[int, Recompute | None] = {}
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

    def _price(self, evictor: Evictor, index: int) -> Recompute | None:
        move = evictor.move(index)
        self._prices[int(evictor.keys[index])] = move.price if move else np.inf
        return move

    def _apply(self, lifetimes: Lifetimes, moves: list[Recompute]) -> Lifetimes | None:
        runs = sorted({(move.position, op) for move in moves for op in move.chain})
        positions, ops = zip(*runs, strict=True)
        return self._evaluate(lifetimes, np.insert(lifetimes.sequence, positions, ops))

    def _evaluate(self, lifetimes: Lifetimes, sequence: np.ndarray) -> Lifetimes | None:
        self.trials += 1
        trial = Lifetimes(lifetimes.tables, sequence).pruned()
        if len(trial.sequence) > self._limits.length or trial.flops > self._limits.flops:
            return None
        return None if lifetimes.tables.never_saved[trial.saved].any() else trial


def _peak_and_width(lifetimes: Lifetimes) -> tuple[int, int]:
    """Returns the peak and how many kernels reach it: lowering one of them is progress too."""
    return lifetimes.peak, int(np.count_nonzero(lifetimes.profile == lifetimes.peak))


def _reach(lifetimes: Lifetimes, evictor: Evictor) -> Floats:
    """Returns the share of the kernels near the peak that each move would lower."""
    pressure = np.exp((lifetimes.profile - lifetimes.peak) / (_NEAR_PEAK * lifetimes.peak + 1))
    total = np.concatenate(([0], np.cumsum(pressure + 1e-6)))
    first, stop = lifetimes.kernel[evictor.before] + 1, lifetimes.kernel[evictor.position]
    reach: Floats = np.maximum(total[stop] - total[first], 1e-9) / total[-1]
    return reach


def _rank(price: Floats, reach: Floats) -> Floats:
    """Returns each move's rank, where lower is better. Free moves come before all others."""
    return np.where(price > 0, price / reach, price - reach)
