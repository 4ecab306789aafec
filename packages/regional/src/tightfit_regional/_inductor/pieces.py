"""Cuts a repetitive graph at its library calls, so that each distinct piece is compiled once.

Idea: Inductor may fuse nothing across a library call anyway. So the runs of ops between such calls
give the same kernels alone as in the whole graph. A deep model has few distinct runs, whichever
plan it follows, and the rest of it is plain ATen calls.

Limits: a piece keeps the traced strides at its edges and cannot write over its inputs. So a graph
with convolutions, whose layouts Inductor changes, stays whole. So does one that repeats little, or
has an op that only Inductor runs well.
"""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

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
    """The graphs that are made from its nodes inherit the mark."""
    calls = [node for node in joint.graph.nodes if node.op == "call_function"]
    found: list[list[Any]] = [[]]
    for node in (node for node in calls if not (is_view(node) or is_size(node))):
        if fusion_of(node):
            found[-1].append(node.target)
        else:
            found.append([])
    total, distinct = (sum(map(len, each)) for each in (found, set(map(tuple, found))))
    if total >= _REPEATS * distinct > 0:
        for node in calls:
            node.meta[_MARK] = True


def is_in_pieces(graph: GraphModule) -> bool:
    calls = [node for node in graph.graph.nodes if node.op == "call_function"]
    return any(node.meta.get(_MARK) for node in calls) and all(map(_runs_anywhere, calls))


def pieces_of(graph: GraphModule) -> Iterator[Piece]:
    """Each must be replaced before the next is asked for."""
    _hoist_seeds(graph)
    symbols = Symbols(graph.graph)
    for ops in list(runs(graph, lambda node: _is_fused(node) or None)):
        if len(ops) > 1 or _namespace(ops[0]) != "aten":  # Alone, an op has a kernel in ATen.
            yield outline(ops, symbols)


def _is_fused(node: Node) -> bool:
    return fusion_of(node) is not None and not _is_seed(node)


def _is_seed(node: Node) -> bool:
    return node.op == "call_function" and "inductor_lookup_seed" in str(node.target)


def _hoist_seeds(graph: GraphModule) -> None:
    """Each has another index, which would make every layer's piece a new one."""
    for node in list(filter(_is_seed, graph.graph.nodes)):
        place = node.prev
        while place not in node.all_input_nodes and (
            is_view(place) or is_size(place) or _is_fused(place)
        ):
            place = place.prev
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
