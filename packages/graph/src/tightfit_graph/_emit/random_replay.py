"""Makes every run of a repeated random op draw the same numbers."""

import operator
from collections.abc import Mapping
from typing import Any, Protocol

import torch
from torch.fx import Graph, Node

from tightfit_graph import _torch
from tightfit_graph._fx import draws as _draws
from tightfit_graph._fx import host_draws as _host
from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._fx import work as _work


class Side(Protocol):
    """The forward or the backward graph, while it is being written."""

    graph: Graph

    @property
    def is_backward(self) -> bool: ...

    def receive(self, saved: Node) -> Node: ...

    def call(self, like: Node, args: Any, kwargs: Any, target: Any = None, **meta: Any) -> Node: ...


class RandomReplay:
    def __init__(self, runs: Mapping[Node, int], graph_safe: bool) -> None:
        self.generators: dict[str, list[Node]] = {"fwd": [], "bwd": []}
        self._runs, self._graph_safe = runs, graph_safe
        self._states: dict[Node, Node] = {}
        self._paired: dict[Node, Side] = {}

    def call(self, builder: Side, node: Node, args: Any, kwargs: Any) -> Node | None:
        """Adds one run of a repeated random op. Returns None if `node` needs no replay."""
        if node not in self._runs:
            return None
        device = _work.tensors(_nodes.value(node))[0].device
        args = (node.target, *args)
        if self._graph_safe and device.type == "cuda" and not _host.state_bytes(node.target):
            kwargs = {**kwargs, "rng_state": self._generator(builder, node, device)}
            return builder.call(node, args, kwargs, _torch.graphsafe_run_with_rng_state)
        if node in self._states:
            state = builder.receive(self._states[node])
            return builder.call(node, (state, *args), kwargs, _draws.redraw)
        example = _state_like(_work.tensors(_nodes.value(node))[0], node.target)
        both = builder.call(node, args, kwargs, _draws.draw, val=(example, _nodes.value(node)))
        self._states[node] = builder.call(node, (both, 0), {}, operator.getitem, val=example)
        self._states[node].meta.pop(_torch.UNCHECKED, None)
        return builder.call(node, (both, 1), {}, operator.getitem)

    def _generator(self, builder: Side, node: Node, device: torch.device) -> Node:
        """Adds a generator input. AOTAutograd keeps each forward and backward pair in sync."""
        first = self._paired.setdefault(node, builder)
        if self._runs[node] != 2 or first.is_backward:
            raise ValueError(
                f"The schedule runs the random op {node.name} {self._runs[node]} times, but the "
                "graph-safe form allows one run in forward and one in backward. "
                "Mark the op `once` in the problem, or emit without graph_safe_rng."
            )
        side = "bwd" if builder.is_backward else "fwd"
        number = list(self._paired).index(node)
        generator = builder.graph.placeholder(f"{side}_rng_state_{number}")
        generator.meta["val"] = _torch.cuda_generator(device.index or 0)
        self.generators[side].append(generator)
        self.generators[side].sort(key=lambda made: int(made.name.rpartition("_")[2]))
        return generator


def _state_like(fake: torch.Tensor, op: Any) -> torch.Tensor:
    size = _draws.state_bytes(fake.device) + _host.state_bytes(op)
    return fake.new_empty(size, dtype=torch.uint8, device="cpu")
