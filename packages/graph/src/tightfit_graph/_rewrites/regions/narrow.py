"""Finds tile regions that widen nothing: norms, and projections with their adapters.

Going up the graph, an op joins a region if all its readers are in that region, so a region has one
exit and no cycle. A sum over rows does not count as a reader: it joins its operand's region. A
backward region also includes the forward intermediates that it reads, and so recomputes them.

The rows must be all dimensions but the last, and their count must be that of some matmul, or that
times the heads of a norm.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.fx import Graph, Node

from tightfit_graph import _torch
from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._rewrites.regions import row_ops as ops
from tightfit_graph._rewrites.regions.region import Region
from tightfit_graph._rewrites.regions.row_ops import Frame, kind_of, shape
from tightfit_graph._rewrites.regions.wide import is_wide, tensor_operands
from tightfit_graph._rewrites.writer import same_shape


def narrow_regions(
    graph: Graph, rows: Any, skipped: Collection[Node]
) -> Iterator[tuple[Region, str]]:
    """Yields each region with its side, backward first. The caller may replace each as it comes."""
    sides = _nodes.traced_sides(graph)
    members = {n for n in sides if n not in skipped and _is_row_wise(n, rows)}
    for node in sorted(filter(_nodes.is_view, members), reverse=True):
        if all(sides.get(user) == "backward" for user in node.users):
            sides[node] = "backward"
    forward = {node for node in members if sides[node] == "forward"}
    later = {node for node in sides if sides[node] == "backward"}
    inside = {node for node, root in _roots(forward, ignored=later).items() if node is not root}

    sums = {node: operand for node in later if (operand := _summed(node, rows))}
    turned = {operand for operand in sums.values() if kind_of(operand) == "permute"}
    hanging = {*sums, *(node for node in turned if sums.keys() >= node.users.keys())}
    for node in sorted(members - forward - hanging, reverse=True):
        if hanging.issuperset(node.users):
            hanging.add(node)
    roots = _roots(members - forward - hanging, ignored=hanging)
    for node in sorted(hanging):
        operands = (each for each in node.all_input_nodes if roots.get(each, each) is not each)
        if (operand := next(operands, None)) and (node not in sums or operand is sums[node]):
            roots[node] = roots[operand]
    for region in _regions(roots, sums):
        read = _nodes.reachable(region.members, lambda x: inside.intersection(x.all_input_nodes))
        region.frames |= {node: _frame(node) for node in read.difference(region.members)}
        yield region, "backward"
    remaining = {node for node in forward if not _torch.is_erased(node)}
    for region in _regions(_roots(remaining, ignored=()), {}):
        yield region, "forward"


def rows_of_heads(graph: Graph, rows: Any) -> list[Any]:
    """Returns the row counts of the norms that take each head of a row alone, as Qwen3's do."""
    found = {}
    for node in _nodes.calls(graph):
        if ops.short_name(node) == "mean" and ops.dims(node) == {-1} and len(shape(node)) > 2:
            *tokens, heads, _ = shape(node.args[0])
            if not ops.is_one(heads) and _torch.surely(math.prod(tokens) == rows):
                found[_torch.expression(heads)] = rows * heads
    return list(found.values())


def _roots(members: Collection[Node], ignored: Collection[Node]) -> dict[Node, Node]:
    """Returns, for each member, the exit node of its region."""
    roots: dict[Node, Node] = {}
    for node in sorted(members, reverse=True):
        readers = (u for u in node.users if u not in ignored and not _nodes.is_size_query(u))
        owners = {roots.get(reader) for reader in readers}
        roots[node] = (owners.pop() if len(owners) == 1 else None) or node
    return roots


def _regions(roots: dict[Node, Node], sums: dict[Node, Node]) -> Iterator[Region]:
    grouped = defaultdict(list)
    for node in sorted(roots):
        grouped[roots[node]].append(node)
    for root, members in grouped.items():
        if len(members) > 1 and _torch.surely_contiguous(_nodes.value(root)):
            frames = {node: _frame(node) for node in members if node not in sums}
            yield Region(root, frames, {node: sums[node] for node in members if node in sums})


def _frame(node: Node) -> Frame:
    if kind_of(node) == "permute":
        return Frame(-2)
    return Frame(None if ops.is_one(shape(node)[-1]) else -1)


def _has_rows(node: Any, rows: Any) -> bool:
    value = _nodes.value(node) if isinstance(node, Node) else None
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.dim() < 2:
        return False
    return _torch.surely(math.prod(value.shape[:-1]) == rows)


def _is_row_wise(node: Node, rows: Any) -> bool:
    kind = kind_of(node)
    if kind is None or not _has_rows(node, rows):
        return False
    first: Any = node.args[0]
    if kind == "reshape":
        return _has_rows(first, rows) and _torch.surely_contiguous(_nodes.value(first))
    if kind == "product":
        left: Any = node.args[-2]
        is_plain = len(shape(node)) == 2 and not node.kwargs and not ops.is_one(shape(node)[1])
        has_wide_bias = len(node.args) == 3 and is_wide(shape(first), -1)
        return is_plain and not has_wide_bias and kind_of(left) != "permute"
    if kind == "reduce" or (kind == "along" and "softmax" in ops.short_name(node)):
        is_last = ops.dims(node) == {-1} and len(shape(first)) == len(shape(node))
        return is_last and not ops.is_one(shape(first)[-1])
    wide = (shape(each) for each in tensor_operands(node) if is_wide(shape(each), -1))
    return kind == "map" and all(same_shape(sides, shape(node)) for sides in wide)


def _summed(node: Node, rows: Any) -> Node | None:
    """Returns the operand whose rows the node sums over, as a weight's gradient does, or None."""
    name, first = ops.short_name(node), next(iter(node.all_input_nodes), node)
    if name == "sum" and kind_of(node) and _has_rows(first, rows):
        return first if ops.dims(node) == set(range(-len(shape(first)), -1)) else None
    if name == "mm" and kind_of(node) and kind_of(first) == "permute":
        source = first.all_input_nodes[0]
        is_turned = same_shape(shape(first), shape(source)[::-1]) and _has_rows(source, rows)
        is_turned = is_turned and ops.order_of(first) == [1, 0]
        return first if is_turned and min(map(ops.traced, shape(node))) > 1 else None
    return None
