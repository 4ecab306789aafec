"""Turns a choice of what to recompute into an order that runs no op twice in one pass.

A recomputed op runs as late as it can, and a backward op that frees memory as early as it can. The
order is always valid, since run-once and random ops keep their places. No search is done.
"""

from collections.abc import Iterable

import numpy as np

from tightfit_remat._arrays.lifetimes import Lifetimes
from tightfit_remat._arrays.tables import Flags, Tables


class Arranger:
    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._backward = _freeing_first(tables)

    def arrange(self, late: Flags) -> Lifetimes:
        """Returns the order in which backward recomputes `late` ops just before their first use."""
        tables = self._tables
        is_late = (late & ~tables.once | tables.backward).tolist()
        backward = self._with_inputs([*self._backward, tables.end], is_late)
        wanted = [tables.maker[s] for op in backward for s in tables.reads[op]]
        wanted = [op for op in wanted if not is_late[op] and op < tables.start]
        wanted += np.flatnonzero(tables.forward).tolist()
        ordinary = [op < tables.start for op in range(tables.end + 1)]
        forward = self._soonest(sorted(self._with_inputs(wanted, ordinary)))
        sequence = [tables.start, *forward, tables.boundary_mark, *backward]
        return Lifetimes(tables, np.array(sequence, np.int64)).pruned()

    def _with_inputs(self, ops: Iterable[int], may_add: list[bool]) -> list[int]:
        """Returns `ops`, each preceded by the missing producers that `may_add` allows."""
        reads, maker = self._tables.reads, self._tables.maker
        placed: set[int] = set()
        order: list[int] = []
        for op in ops:
            if op in placed:
                continue
            placed.add(op)
            group = [op]
            for member in group:
                for source in (maker[storage] for storage in reads[member]):
                    if may_add[source] and source not in placed:
                        placed.add(source)
                        group.append(source)
            order += sorted(group)
        return order

    def _soonest(self, forward: list[int]) -> list[int]:
        """Returns `forward`, with each op moved in from backward right after its last input."""
        tables = self._tables
        after: dict[int, int] = {}
        for op in forward:
            makers = (tables.maker[storage] for storage in tables.reads[op])
            latest = max((after.get(maker, -1) for maker in makers), default=-1)
            after[op] = op if op < tables.problem.boundary else latest
        return sorted(forward, key=lambda op: (after[op], op))


def _freeing_first(tables: Tables) -> list[int]:
    """Returns backward's ops in traced order, except that ops which free memory move earlier."""
    own = np.flatnonzero(tables.backward).tolist()
    size = tables.bytes.tolist()
    movable = (tables.backward & ~tables.once & ~tables.random).tolist()
    waiting = {s: set(tables.readers[s]) for op in own for s in tables.makes[op]}
    at_hand = {*tables.makes[tables.start], *tables.makes[tables.boundary_mark]}
    order: dict[int, None] = {}
    effects = [op for op in reversed(own) if tables.once[op]]

    def frees(op: int) -> bool:
        if not movable[op] or op in order or not at_hand.issuperset(tables.reads[op]):
            return False
        if effects and effects[-1] < op:  # It may be a check that guards this op.
            return False
        freed = sum(size[s] for s in tables.reads[op] if waiting.get(s) == {op})
        return freed > 0 and freed >= sum(size[s] for s in tables.makes[op])

    for first in own:
        pending = [first]
        while pending:
            if (op := pending.pop()) in order:
                continue
            order[op] = None
            if effects and effects[-1] == op:
                effects.pop()
            touched = (*tables.reads[op], *tables.makes[op])
            at_hand.update(touched)
            for storage in tables.reads[op]:
                waiting.get(storage, set()).discard(op)
            near = {
                reader for s in touched if len(waiting.get(s, ())) == 1 for reader in waiting[s]
            }
            pending += sorted(filter(frees, near), reverse=True)
    return list(order)
