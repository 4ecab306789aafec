"""The symbolic sizes that a piece of a graph needs as inputs, besides its tensors."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_symbols

_aten = torch.ops.aten


class Symbols:
    """Finds the node that holds each size symbol, or adds one that reads it from a tensor."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._nodes: dict[Any, Node] = {}
        self._reads: dict[Any, tuple[Any, tuple[Any, ...], Any]] = {}
        for node in graph.nodes:
            value = node.meta.get("val")
            if _is_symbol(value) and value.node.expr not in self._reads:
                self._nodes.setdefault(value.node.expr, node)
            elif isinstance(value, torch.Tensor) and value.layout == torch.strided:
                for target, arguments, size in _sizes(node, value):
                    if _is_symbol(size):
                        self._reads.setdefault(size.node.expr, (target, arguments, size))

    def needed_by(self, values: Sequence[Any]) -> list[Node]:
        symbols = sorted(free_symbols([v for v in values if v is not None]), key=str)
        return [self._node(s) for s in symbols if s in self._nodes or s in self._reads]

    def _node(self, symbol: Any) -> Node:
        if symbol not in self._nodes:
            target, arguments, size = self._reads[symbol]
            place = arguments[0].next  # A later read would extend the tensor's life.
            while place.op == "placeholder":
                place = place.next
            with self._graph.inserting_before(place):
                self._nodes[symbol] = self._graph.call_function(target, arguments)
            self._nodes[symbol].meta["val"] = size
        return self._nodes[symbol]


def _is_symbol(value: Any) -> bool:
    return isinstance(value, torch.SymInt | torch.SymFloat) and bool(value.node.expr.is_Symbol)


def _sizes(node: Node, value: torch.Tensor) -> Iterator[tuple[Any, tuple[Any, ...], Any]]:
    for dim in range(value.ndim):
        yield _aten.sym_size.int, (node, dim), value.size(dim)
        yield _aten.sym_stride.int, (node, dim), value.stride(dim)
    yield _aten.sym_storage_offset.default, (node,), value.storage_offset()
