"""Finds the cheapest way to supply later ops: save each storage, or recompute it.

A minimum cut prices chains of recomputation correctly, which a knapsack of independent items
cannot. Each op and each storage is a vertex; those on the sink's side are needed later.

The cut is exact for prices rounded down to 30 bits of their sum, so its value is a lower bound. It
knows neither the order of ops nor the peak.
"""

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, maximum_flow

from tightfit_remat._arrays.costs import Floats
from tightfit_remat._arrays.tables import Flags, Tables

_UNCUTTABLE = 2**30  # SciPy's capacities have 32 bits.


class Cutter:
    def __init__(self, tables: Tables, later: Flags | None = None) -> None:
        """`later` marks the ops that certainly run later: by default, the backward."""
        ops, storages = len(tables.reads), len(tables.maker)
        if later is None:
            later = tables.backward | (np.arange(ops) == tables.end)
        self._ops, self._later = ops, later
        self._source, self._sink = ops + storages, ops + storages + 1
        read, reader = tables.edges
        read, reader = read[reader != tables.boundary_mark], reader[reader != tables.boundary_mark]
        sinks = np.flatnonzero(later)
        self._tails = np.concatenate(
            (np.full(ops, self._source), tables.maker, ops + read, sinks)
        ).astype(np.int32)
        self._heads = np.concatenate(
            (np.arange(ops + storages), reader, np.full(len(sinks), self._sink))
        ).astype(np.int32)

    def cut(self, rerun: Floats, keep: Floats) -> tuple[Flags, float]:
        """Returns the ops to run later, and a lower bound on the cheapest total price.

        `rerun` prices each op and `keep` each storage; infinity forbids.
        """
        prices = np.concatenate((np.where(self._later, 0, rerun), keep))
        finite = np.isfinite(prices)
        scale = (_UNCUTTABLE - 1) / (prices[finite].sum() or 1)
        capacity = np.full(len(self._tails), _UNCUTTABLE, np.int32)
        capacity[: len(prices)][finite] = np.floor(prices[finite] * scale)
        shape = (self._sink + 1, self._sink + 1)
        network = csr_array((capacity, (self._tails, self._heads)), shape=shape)
        network.eliminate_zeros()
        flow = maximum_flow(network, self._source, self._sink)
        spare = network - flow.flow
        spare.eliminate_zeros()
        early = breadth_first_order(spare, self._source, return_predecessors=False)
        late = np.ones(self._ops, bool)
        late[early[early < self._ops]] = False
        return late, float(flow.flow_value / scale)
