"""Graphs with plans made of a chain of layers, and no compiler behind them."""

from functools import cache

import torch

from tightfit_graph import Op, Problem, Storage
from tightfit_remat import plan
from tightfit_step import Devices, Overhead, PlannedGraph

SIZE = 1000


@cache
def planned(layers, aim):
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
    problem = Problem(tuple(storages), tuple(ops), layers, (values[-1],), (gradient,))
    return plan(problem, **vars(aim))


class Node(torch.autograd.Function):
    """Looks like a compiled graph to autograd."""

    _aot_id = 0

    @staticmethod
    def forward(ctx, *inputs):
        ctx.inputs = [each.shape if isinstance(each, torch.Tensor) else None for each in inputs]
        return torch.zeros(())

    @staticmethod
    def backward(ctx, _):
        return tuple(None if shape is None else torch.ones(shape) for shape in ctx.inputs)


class Graph:
    """Runs the plan that the tracker wants, and plans one if there is none, as a backend does."""

    def __init__(self, tracker, key, layers=8, **fields):
        self.tracker, self.key, self.layers, self.fields = tracker, key, layers, fields
        self.compiled, self.ran, self.refusals = {}, [], []

    def __call__(self, *inputs):
        current = (each for each in reversed(self.compiled) if self.tracker.is_current(each))
        graph = next(current, None) or self._compile(inputs)
        (output,) = self.compiled[graph](*inputs)
        return output

    def _compile(self, inputs):
        tracker, is_whole = self.tracker, self.fields.get("is_whole", False)
        tracker.note(inputs, is_whole)
        overhead = self.fields.get("overhead", Overhead())
        aim = tracker.aim(self.key, Devices(), overhead, is_whole=is_whole)
        graph = tracker.register(PlannedGraph(self.key, planned(self.layers, aim), **self.fields))

        def run(*inputs):
            self.ran.append(graph)
            return [Node.apply(*inputs)]

        self.compiled[graph] = tracker.counted(run, graph, on_refusal=self.refusals.append)
        return graph


def step(tracker, *graphs, inputs=()):
    tracker.run(lambda: [graph(*inputs) for graph in graphs] and None, (), {})
    return tracker.figures()
