"""Cuts a repetitive graph before its library calls, so that each distinct piece is compiled once.

Idea: Inductor may fuse nothing across a library call anyway. A piece is a stretch of library calls
and the fused ops that follow them, so it gives the same kernels alone as in the whole graph. A deep
model has few distinct pieces, whichever plan it follows.

Limits: a piece keeps the traced strides at its edges and cannot write over its inputs. So a graph
with convolutions, whose layouts Inductor changes, stays whole. So does one that repeats little, or
has an op that can be neither in a piece nor left to ATen.
"""

import operator
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from tightfit_regional import _torch
from tightfit_regional._inductor.fusion import fusion_of
from tightfit_regional._nodes import SCALARS, is_size, is_view
from tightfit_regional._pieces.outline import Piece, outline
from tightfit_regional._pieces.runs import is_compilable, runs
from tightfit_regional._pieces.symbols import Symbols

_MARK = "tightfit_in_pieces"
_REPEATS = 2.5
"""How often the average fused op must occur. Below that, pieces cost more than they save."""
_PLAIN = "aten", "prims", "tightfit"


def mark_if_repetitive(joint: GraphModule) -> None:
    """Marks the nodes of `joint` if pieces would pay. Its forward and backward inherit the mark."""
    calls = [node for node in joint.graph.nodes if node.op == "call_function"]
    found: list[list[Any]] = [[]]
    for node in (node for node in calls if not (is_view(node) or is_size(node))):
        if fusion_of(node):
            found[-1].append(node.target)
        else:
            found.append([])
    total, distinct = (sum(map(len, each)) for each in (found, set(map(tuple, found))))
    if total >= _REPEATS * distinct > 0:
        mark(joint)


def mark(joint: GraphModule) -> None:
    """Has the forward and backward of `joint` compiled in pieces, if they can be."""
    for node in joint.graph.nodes:
        if node.op == "call_function":
            node.meta[_MARK] = True


def is_in_pieces(graph: GraphModule) -> bool:
    calls = [node for node in graph.graph.nodes if node.op == "call_function"]
    return any(node.meta.get(_MARK) for node in calls) and all(map(_runs_anywhere, calls))


def pieces_of(graph: GraphModule) -> Iterator[Piece]:
    """Yields the pieces of `graph`. The caller must replace each before it asks for the next."""
    _hoist_seeds(graph)
    symbols = Symbols(graph.graph)
    for ops in [ops for run in runs(graph, _may_be_in_a_piece) for ops in _cut(run)]:
        if len(ops) > 1 or _namespace(ops[0]) != "aten":  # A single ATen op keeps its kernel.
            yield outline(_with_views(ops), symbols)
    for node in reversed(graph.graph.nodes):
        if is_view(node) and not node.users:
            graph.graph.erase_node(node)


def _may_be_in_a_piece(node: Node) -> bool | None:
    return _namespace(node) == "aten" or _is_fused(node) or None


def _cut(run: list[Node]) -> Iterator[list[Node]]:
    fused = list(map(_is_fused, run))
    starts = [i for i in range(1, len(run)) if fused[i - 1] and not fused[i]]
    return (run[start:stop] for start, stop in pairwise([0, *starts, len(run)]))


def _with_views(ops: list[Node]) -> list[Node]:
    """Returns `ops` with their own copies of the views that they read, which cost no memory."""
    graph, found, inside = ops[0].graph, list[Node](), set(ops)
    copies: dict[Node, Node] = {}

    def own(node: Node) -> Node:
        base = node
        while _is_plain_view(base):
            base = base.all_input_nodes[0]
        if base is node or base in inside:
            return node
        if node not in copies:
            copies[node] = graph.node_copy(node, own)
            found.append(copies[node])
        return copies[node]

    for op in ops:
        with graph.inserting_before(op):
            op.args, op.kwargs = map_arg((op.args, op.kwargs), own)
        found.append(op)
    return found


def _is_plain_view(node: Node) -> bool:
    is_one = _torch.is_view_op(node.target) and isinstance(node.meta.get("val"), torch.Tensor)
    return is_one and "as_strided" not in str(node.target)


def _is_fused(node: Node) -> bool:
    return fusion_of(node) is not None and not _is_seed(node)


def _is_seed(node: Node) -> bool:
    return node.op == "call_function" and "inductor_lookup_seed" in str(node.target)


def _hoist_seeds(graph: GraphModule) -> None:
    """Moves each lookup of a random seed out of the pieces.

    Every lookup has a different index, which would make every layer's piece distinct.
    """
    for node in list(filter(_is_seed, graph.graph.nodes)):
        place = node.all_input_nodes[0]
        while place.next.op == "placeholder":
            place = place.next
        if place.next is not node:
            place.append(node)


def _runs_anywhere(node: Node) -> bool:
    value = node.meta.get("val")
    if node.target is operator.getitem or is_size(node):
        return True
    if isinstance(value, SCALARS) or _namespace(node) not in _PLAIN:
        return _torch.is_functional_op(node.target) and not isinstance(value, SCALARS)
    if isinstance(value, torch.Tensor) and (value.layout != torch.strided or value.is_complex()):
        return False
    name = str(node.target)
    return "convolution" not in name and ("inductor_rand" not in name or is_compilable(node))


def _namespace(node: Node) -> str:
    return getattr(node.target, "namespace", "")
