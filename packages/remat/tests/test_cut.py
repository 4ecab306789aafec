"""The cut, with NetworkX as the oracle."""

import networkx as nx
import numpy as np
import pytest
from problems import generated

from tightfit_remat._arrays.cut import Cutter
from tightfit_remat._arrays.tables import Tables


@pytest.mark.parametrize("seed", range(25))
def test_the_cut_is_the_cheapest_and_its_value_a_lower_bound(seed):
    tables, rng = Tables(generated(seed, layers=8), "roofline"), np.random.default_rng(seed)
    ops, storages = range(len(tables.reads)), range(len(tables.maker))
    rerun = np.where(tables.once, np.inf, rng.integers(1, 50, len(ops)))
    keep = rng.integers(1, 50, len(storages)).astype(float)
    later = {*np.flatnonzero(tables.backward).tolist(), tables.end}
    readers = [[op for op in tables.readers[s] if op != tables.boundary_mark] for s in storages]

    network = nx.DiGraph()  # An edge with no capacity cannot be cut.
    network.add_edges_from((op, "later") for op in later)
    network.add_edges_from((f"s{s}", op) for s in storages for op in readers[s])
    for op in set(ops) - later:
        network.add_edge("now", op, **{"capacity": rerun[op]} if rerun[op] < np.inf else {})
    for storage in storages:
        network.add_edge(tables.maker[storage], f"s{storage}", capacity=keep[storage])
    cheapest = nx.minimum_cut_value(network, "now", "later")

    late, value = Cutter(tables).cut(rerun, keep)
    kept = [s for s in storages if not late[tables.maker[s]] and late[readers[s]].any()]
    assert late[list(later)].all()
    assert keep[kept].sum() + sum(rerun[op] for op in set(ops) - later if late[op]) == cheapest
    assert cheapest * (1 - 1e-5) <= value <= cheapest
