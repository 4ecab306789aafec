"""A lower bound on the cost of any schedule within a budget.

Take the moment at which some op of the backward first runs. Its ancestors have run, and its
descendants have not. Whatever those descendants need is either held at that moment or made after
it, and making an ancestor's result again costs extra. Charging the held bytes a price instead of
limiting them leaves a minimum cut, and every price gives a valid bound.

It assumes this joint graph and this cost and memory model, and nothing about the order of ops. It
looks at one moment only, so it is loosest near the floor, where every moment is tight.
"""

import numpy as np

from tightfit_remat._arrays.cut import Cutter
from tightfit_remat._arrays.tables import Flags, Tables

_CUTS = 8
"""Prices to try after the first two. Each gives a valid bound; more only tighten it."""
_MOMENTS = 6
"""How many of the backward's first unfusible ops are considered."""


def lower_bound(tables: Tables, budget: int) -> float:
    moment = _moment(tables)
    later = _reachable(tables, moment, downstream=True)
    later[[moment, tables.boundary_mark]] = False
    done = _reachable(tables, moment, downstream=False) | tables.forward
    needed = _reachable(tables, tables.end, downstream=False) | tables.forward

    read, reader = tables.edges
    stored = np.zeros(len(tables.maker), bool)
    stored[read[needed[reader] & ~tables.fusible[reader]]] = True
    base = tables.op_cost[needed].sum() + tables.store_cost[stored].sum()

    present = [*tables.reads[moment], *tables.makes[moment], *tables.makes[tables.boundary_mark]]
    present = sorted(
        {*present, *tables.reads[tables.boundary_mark]} - set(tables.makes[tables.start])
    )
    room = budget - tables.bytes[present].sum() - tables.workspace[moment]
    size = tables.saving_bytes.astype(float)
    size[[*present, *(each.gradient for each in tables.problem.handovers if not each.stays)]] = 0
    keep = np.where(stored, 0, tables.store_cost)
    rerun = np.where(done, np.where(tables.once, np.inf, tables.op_cost), 0)
    rerun[[tables.start, tables.boundary_mark]] = np.inf
    cutter = Cutter(tables, later)

    def at(price: float) -> tuple[float, float]:
        """Returns the bound at one price, and the bytes by which its cut exceeds the room."""
        late, value = cutter.cut(rerun, keep + price * size)
        held = np.unique(read[late[reader] & (reader != tables.boundary_mark)])
        held = held[~late[np.array(tables.maker, np.int64)[held]]]
        return value - price * room, size[held].sum() - room

    # The bound is concave in the price, so its peak is near where two tangents meet.
    low, high = 0.0, 64 * float(tables.op_cost.sum() / max(size.sum(), 1))
    best, rise = at(low)
    if rise <= 0:
        return float(base + best)
    at_low, (at_high, fall) = best, at(high)
    for _ in range(_CUTS):
        best = max(best, at_low, at_high)
        if fall >= 0 or rise <= 0:
            break
        price = (at_high - at_low + rise * low - fall * high) / (rise - fall)
        if not low < price < high:
            break
        value, slope = at(price)
        if slope > 0:
            low, at_low, rise = price, value, slope
        else:
            high, at_high, fall = price, value, slope
    return float(base + max(best, at_low, at_high))


def _moment(tables: Tables) -> int:
    """Returns an early backward op that uses much memory, and that most later ops depend on."""
    early = np.flatnonzero(tables.backward & ~tables.fusible)[:_MOMENTS].tolist()
    waiting = {op: _reachable(tables, op, downstream=True).sum() for op in early}
    early = [op for op in early if waiting[op] >= 0.9 * max(waiting.values())]
    inputs = set(tables.makes[tables.start])

    def footprint(op: int) -> int:
        return int(tables.bytes[list({*tables.reads[op], *tables.makes[op]} - inputs)].sum())

    return max(early, key=footprint, default=tables.boundary_mark)


def _reachable(tables: Tables, op: int, downstream: bool) -> Flags:
    found, pending = {op}, [op]
    for current in pending:
        if downstream:
            near = {
                reader for storage in tables.makes[current] for reader in tables.readers[storage]
            }
        else:
            near = {tables.maker[storage] for storage in tables.reads[current]}
        pending += near - found
        found |= near
    flags = np.zeros(len(tables.reads), bool)
    flags[pending] = True
    return flags
