"""Graphs with plans made of a chain of layers, and no compiler behind them."""

from tightfit_graph import Op, Problem, Storage
from tightfit_remat import plan
from tightfit_step import Devices, Overhead, PlannedGraph

SIZE = 1000


def chain(layers):
    """Layer i's backward reads layer i's result."""
    storages = [Storage("x", 0, "input"), Storage("tangent", 0, "tangent")]
    ops = []

    def add(reads, side):
        ops.append(Op(f"op{len(ops)}", "op", reads, (len(storages),), side, flops=10**6))
        storages.append(Storage(ops[-1].name, SIZE))
        return len(storages) - 1

    values = [0]
    for _ in range(layers):
        values.append(add((values[-1],), "forward"))
    gradient = 1
    for value in values[:0:-1]:
        gradient = add((gradient, value), "backward")
    return Problem(tuple(storages), tuple(ops), layers, (values[-1],), (gradient,))


def planned(ledger, key, layers=8, *, is_whole=False, overhead=None):
    overhead = overhead or Overhead()
    aim = ledger.aim(key, Devices(), overhead, is_whole=is_whole)
    return PlannedGraph(key, plan(chain(layers), **vars(aim)), is_whole, overhead=overhead)


def step(ledger, *graphs):
    ledger.begin()
    for graph in graphs:
        ledger.enter(graph, [])
    ledger.end()
    return ledger.latest
