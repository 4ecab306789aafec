"""Reads an attention mask as a function that makes any tile of it from smaller tensors.

The function is the mask's pointwise ops and lookups, up to the tensors that do not vary with both
the query and the key. It has no shapes of its own: broadcasting its operands gives them.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from tightfit_graph import _torch
from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._rewrites.regions import row_ops as ops
from tightfit_graph._rewrites.regions.row_ops import kind_of, shape
from tightfit_graph._rewrites.writer import same_shape


@dataclass(frozen=True)
class Mask:
    function: GraphModule
    tables: tuple[Node, ...]
    """The function's first operands, which it indexes into."""
    parts: tuple[Node, ...]
    """The other operands. The function gets the slice of each that broadcasts against a tile."""


def read_mask(mask: Node) -> Mask:
    graph, inputs, made = Graph(), dict[tuple[Node, bool], Node](), dict[Node, Node]()

    def given(node: Node, is_table: bool = False) -> Node:
        if (node, is_table) not in inputs:
            inputs[node, is_table] = graph.placeholder(f"given_{len(inputs)}")
        return inputs[node, is_table]

    def value(node: Node) -> Node:
        node = _without_views(node)
        if node in made:
            return made[node]
        if not (_is_square(node) and _is_pointwise(node)):
            return given(node)
        is_lookup = ops.short_name(node) == "index"
        args = map_arg(node.args[is_lookup:], value)
        args = (given(node.all_input_nodes[0], is_table=True), *args) if is_lookup else args
        made[node] = graph.call_function(node.target, args, node.kwargs)  # type: ignore[arg-type]
        return made[node]

    graph.output((value(mask),))
    order = sorted(inputs, key=lambda key: not key[1])
    _nodes.move_to_front(graph, [inputs[key] for key in order])
    tables, parts = ([node for node, kind in order if kind == wanted] for wanted in (True, False))
    return Mask(GraphModule({}, graph), tuple(tables), tuple(parts))


def _is_square(node: Node) -> bool:
    sides = shape(node)
    return len(sides) >= 2 and not any(map(ops.is_one, sides[-2:]))


def _is_pointwise(node: Node) -> bool:
    operands = [_nodes.value(each) for each in node.all_input_nodes]
    if not all(isinstance(each, torch.Tensor) for each in operands):
        return False
    if any(isinstance(each, Node) for each in node.kwargs.values()):
        return False
    if ops.short_name(node) != "index":
        return kind_of(node) == "map"
    indices: Any = node.args[1]
    is_whole = len(indices) == operands[0].dim() and None not in indices
    return is_whole and all(_nodes.value(index).dtype != torch.bool for index in indices)


def _without_views(node: Node) -> Node:
    """Returns the tensor that `node` is a broadcast, a view or an aligned copy of."""
    name, source = ops.short_name(node), next(iter(node.all_input_nodes), node)
    if source is node or not _nodes.is_tensor(source):
        return node
    own, theirs = shape(node), shape(source)
    is_same = same_shape([1] * (len(own) - len(theirs)) + theirs, own)
    if name == "expand" or (is_same and kind_of(node) in ("reshape", "slice")):
        return _without_views(source)
    if name == "slice" and ops.short_name(source) == "constant_pad_nd":
        given, (unpadded, padding, *_) = _torch.arguments(node), source.args
        is_tail = not given["start"] and given["step"] == 1 and padding[0] == 0  # type: ignore[index]
        if is_tail and len(padding) == 2 and same_shape(own, shape(unpadded)):  # type: ignore[arg-type]
            return _without_views(source.all_input_nodes[0])
    return node
