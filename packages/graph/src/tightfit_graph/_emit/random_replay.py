"""Makes every run of a repeated random op draw the same numbers."""

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node

from tightfit_graph import _torch
from tightfit_graph._emit.builder import Builder
from tightfit_graph._fx import draws as _draws
from tightfit_graph._fx import host_draws as _host
from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._fx import work as _work
from tightfit_graph._fx.repeating import is_seeding


class RandomReplay:
    def __init__(self, runs: Mapping[Node, int], graph_safe: bool) -> None:
        self.generators: dict[str, list[Node]] = {"fwd": [], "bwd": []}
        self._runs, self._graph_safe = runs, graph_safe
        self._states: dict[Node, Node] = {}
        self._paired: dict[Node, Builder] = {}

    def call(self, builder: Builder, node: Node, args: Any, kwargs: Any) -> Node | None:
        """Adds one run of a repeated random op. Returns None if `node` needs no replay."""
        if node not in self._runs:
            return None
        result = _work.tensors(_nodes.value(node))[0]
        device, on_host = result.device, _host.state_bytes(node.target)
        args = (node.target, *args)
        if is_seeding(node):  # As Inductor lowers it.
            args = torch.ops.aten.randint.low, -(2**63), 2**63 - 1, list(result.shape)
            kwargs = {"dtype": result.dtype, "device": device}
        if self._graph_safe and device.type == "cuda" and not on_host:
            kwargs = {**kwargs, "rng_state": self._generator(builder, node, device)}
            return builder.call(node, args, kwargs, _torch.graphsafe_run_with_rng_state)
        if node in self._states:
            state = builder.receive(self._states[node])
            return builder.call(node, (state, *args), kwargs, _draws.redraw)
        size = _draws.state_bytes(device) + on_host
        example = result.new_empty(size, dtype=torch.uint8, device="cpu")
        both = builder.call(node, args, kwargs, _draws.draw, val=(example, _nodes.value(node)))
        self._states[node] = builder.call(node, (both, 0), {}, operator.getitem, val=example)
        self._states[node].meta.pop(_torch.UNCHECKED, None)
        return builder.call(node, (both, 1), {}, operator.getitem)

    def _generator(self, builder: Builder, node: Node, device: torch.device) -> Node:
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
