"""A backward graph for when only some of the forward's outputs reached the loss.

Eager skips the backward of an unused output. Feeding it zeros instead turns a gradient of None into
zeros, and an infinite slope into NaN.
"""

from collections.abc import Collection

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from tightfit_graph import _torch
from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._fx import work as _work


def without_tangents(backward: GraphModule, missing: Collection[int]) -> GraphModule:
    """Returns a copy without the inputs at the `missing` positions, or what needs only them.

    A gradient that is removed becomes None. An inner tensor of a subclass cannot be None, so it
    becomes zeros, and the output's metadata lists its position under `tightfit_stand_ins`.
    """
    inputs = backward.graph.find_nodes(op="placeholder")
    absent = {inputs[position] for position in missing}
    flowing = {node for node in inputs if _nodes.is_tangent(node)} - absent
    graph = Graph()
    copies: dict[Node, Node] = {}

    def copy_or_zeros(node: Node) -> Node:
        if node not in copies:
            copies[node] = _zeros(graph, node, copies)
        return copies[node]

    for node in backward.graph.nodes:
        sources = set(node.all_input_nodes)
        if node.op == "output":
            given, parts = _nodes.results(backward.graph), _torch.subclass_results(backward.graph)
            zeros = {i: _zeros(graph, given[i], copies) for i in parts if given[i] in absent}
            kept = map_arg(given, lambda n: None if n in absent else copies[n])
            results = tuple(zeros.get(i, each) for i, each in enumerate(kept))
            graph.output(results).meta = node.meta | {"tightfit_stand_ins": tuple(zeros)}
        elif node in absent:
            continue
        elif sources & absent and not sources & flowing and _can_be_absent(node):
            absent.add(node)
        else:
            copies[node] = graph.node_copy(node, copy_or_zeros)
            if sources & flowing:
                flowing.add(node)
    graph.eliminate_dead_code()
    return _torch.module(backward, graph)


def _can_be_absent(node: Node) -> bool:
    if _torch.written(node):  # Eager would not have run the backward that writes.
        return True
    return bool(_work.tensors(_nodes.value(node))) and not _nodes.is_effect(node)


def _zeros(graph: Graph, like: Node, copies: dict[Node, Node]) -> Node:
    """Adds zeros for a missing gradient that meets a present one, as in a sum or a `cat`."""
    value = _nodes.value(like)
    scalars = {
        _torch.expression(_nodes.value(node)): copy
        for node, copy in copies.items()
        if isinstance(_nodes.value(node), torch.SymInt)
    }
    order = _torch.outermost_first(value)  # Later views rely on the traced layout.
    shape = [_torch.size_node(graph, value.shape[axis], scalars) for axis in order]
    options = {"dtype": value.dtype, "device": value.device}
    node = graph.call_function(torch.ops.aten.full.default, (shape, 0), options)
    node.meta["val"] = zeros = value.new_zeros([value.shape[axis] for axis in order])
    back = [order.index(axis) for axis in range(value.dim())]
    node = graph.call_function(torch.ops.aten.permute.default, (node, back))
    node.meta["val"] = zeros.permute(back)
    return node
