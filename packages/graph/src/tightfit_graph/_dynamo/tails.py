"""Finds in Dynamo's graph the last few ops that make a wide field from much smaller values.

For logits those are the head's product and what follows it, such as a bias, a cap or a cast.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from tightfit_graph import _torch
from tightfit_graph._dynamo.writes import (
    name_of,
    storages_of,
    storages_of_all,
    tensors_of,
    written_by,
)

_PRODUCTS = {"linear", "matmul", "mm", "bmm", "addmm", "einsum", "conv1d", "conv2d", "conv3d"}
_LIGHT = {
    *("float", "half", "bfloat16", "double", "type", "type_as", "item", "size", "Size"),
    *("getattr", "slice"),
    *("cat", "stack", "pad", "interpolate", "softmax", "log_softmax", "normalize", "fill", "copy"),
}
"""These give the same result each time, as do Python's operators, pointwise ops and views."""
_SWITCHES = "autocast", "set_grad_enabled"


@dataclass(frozen=True)
class Tail:
    """The ops that make one field. Its sizes are those that the graph was traced with."""

    run: GraphModule
    """Makes the field from the values of the `sources`."""
    sources: list[Node]
    bytes: int
    """The size of the field."""
    made: int
    """The size of all the tensors that the ops make."""
    rows: dict[int, int]
    """The number of elements in each source that depends on the batch, by position."""

    def growth(self, sources: Sequence[Any]) -> float:
        """Returns how many times as large the field is for these values as it was in tracing."""
        now = sum(sources[i].numel() for i in self.rows)
        return now / sum(self.rows.values()) if self.rows else 1


class Tails:
    """Finds the tails of one graph. `weights` are the inputs that are parameters or buffers."""

    def __init__(self, graph: GraphModule, weights: Collection[Node]) -> None:
        self._graph, self._places = graph, {node: i for i, node in enumerate(graph.graph.nodes)}
        self._writers = defaultdict[int, list[Node]](list)
        self._of_batch = set[Node]()
        for node in graph.graph.nodes:
            for storage in {each for target in written_by(node) for each in storages_of(target)}:
                self._writers[storage].append(node)
            is_batch = node.op == "placeholder" and node not in weights and _size(node) > 1
            if is_batch or not self._of_batch.isdisjoint(node.all_input_nodes):
                self._of_batch.add(node)

    def of(self, field: Node, returned: Iterable[Node]) -> Tail | None:
        """Returns a field's tail, or None if that would save little or cannot run again."""
        if field.op == "placeholder" or not (size := _size(field)):
            return None
        ops, sources = self._walk(field, size)
        kept = [node for node in sources if node.op != "placeholder" or node in self._of_batch]
        made = storages_of_all(ops) - storages_of_all(sources)
        is_small = 2 * sum(map(_size, kept)) <= size
        is_whole = all(set(self._writers[each]) <= ops for each in made)
        if not (is_small and is_whole and all(self._can_keep(node, ops) for node in sources)):
            return None
        if made & storages_of_all(returned):  # It exists anyway.
            return None
        sizes = {min(storages_of(x)): _bytes(x) for x in ops if storages_of(x) & made}
        ordered = sorted(sources, key=self._places.__getitem__)
        rows = {i: _size(x) for i, x in enumerate(ordered) if x in self._of_batch and _size(x)}
        run = self._module(field, ops, ordered)
        return Tail(run, ordered, _bytes(field), sum(sizes.values()), rows)

    def _walk(self, field: Node, size: int) -> tuple[set[Node], set[Node]]:
        """Returns the ops and sources from the field back to the first product on each path."""
        ops, sources, pending = set[Node](), set[Node](), [(field, False)]
        for node, is_operand in pending:
            if node in ops or node in sources:
                continue
            is_wide = 2 * _size(node) > size and not is_operand
            if not self._is_made_again(node, is_wide):
                sources.add(node)
                continue
            ops.add(node)
            is_operand |= name_of(node) in _PRODUCTS
            pending += [(each, is_operand) for each in node.all_input_nodes]
            writers = (each for storage in storages_of(node) for each in self._writers[storage])
            pending += [(each, False) for each in writers if is_wide]
        return ops, sources

    def _is_made_again(self, node: Node, is_wide: bool) -> bool:
        if node.op == "placeholder" or not _is_repeatable(node):
            return False
        if not tensors_of(node):  # Reading a size would keep its whole tensor.
            return not isinstance(node.meta.get("example_value"), torch.SymInt)
        if is_wide:
            return True
        shared = storages_of(node) & storages_of_all(node.all_input_nodes)
        is_written = any(self._writers[x] for x in storages_of_all([node, *node.all_input_nodes]))
        return not is_written and (bool(shared) or node not in self._of_batch)

    def _can_keep(self, node: Node, ops: Collection[Node]) -> bool:
        """True if the node is a size, or a plain tensor that stays as the `ops` found it."""
        value = node.meta.get("example_value")
        if not isinstance(value, torch.Tensor):
            return isinstance(value, torch.SymInt)
        if hasattr(value, "__tensor_flatten__") or value.layout != torch.strided:
            return False
        first = min((self._places[each] for each in node.users if each in ops), default=0)
        return all(self._places[each] < first for each in self._writers[_torch.storage_id(value)])

    def _module(self, field: Node, ops: Collection[Node], sources: list[Node]) -> GraphModule:
        graph = Graph()
        copies = {node: graph.placeholder(node.name) for node in sources}
        for node in self._graph.graph.nodes:
            if node in ops or _is_switch(node):
                copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(copies[field])
        return GraphModule(self._graph, graph)


def _is_repeatable(node: Node) -> bool:
    if node.op == "get_attr":
        return True
    if not (name := name_of(node)) or node.op == "call_module":
        return False
    plain = name.removesuffix("_")
    is_listed = hasattr(operator, name) or plain in _PRODUCTS | _LIGHT
    return is_listed or _torch.is_pointwise_or_view(plain)


def _is_switch(node: Node) -> bool:
    name = name_of(node) if node.op == "call_function" else None
    return bool(name and not tensors_of(node) and any(word in name for word in _SWITCHES))


def _size(node: Node) -> int:
    """Returns the traced number of elements, or 0 if the data decides it."""
    return sum(math.prod(_torch.traced_size(n) or 0 for n in x.shape) for x in tensors_of(node))


def _bytes(node: Node) -> int:
    return _size(node) * tensors_of(node)[0].element_size()
