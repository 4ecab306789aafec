"""Offers joint graphs in which the loss head runs in chunks of rows."""

import contextlib
import copy
import math
from collections.abc import Iterator

from torch.fx import Graph, GraphModule

from tightfit_graph import _head, _nodes, _torch
from tightfit_graph._head_chunks import write_chunks
from tightfit_graph._head_early import scale_afterwards
from tightfit_graph._head_ops import kind_of, shape
from tightfit_graph._head_primitives import spell_out
from tightfit_graph._simplify import simplify
from tightfit_graph._sparse_sums import sum_in_place
from tightfit_graph._writer import UnsuitableError

_MOST_COARSE, _MOST_FINE = 8, 32
"""Each chunk is compiled on its own, so their number is bounded."""
_FINER = 4
_LEAST_ROWS = 2
_MOST_HEADS = 8


def split_loss(joint: GraphModule, *, num_fwd_outputs: int) -> Iterator[GraphModule]:
    """Rewritten copies of `joint`: none if it has no loss head, or else a fast and a small one.

    The first forms the head's gradients in forward, so that nothing is projected twice. The second
    has finer chunks, and never holds the gradient of the head's weight twice.
    """
    roots = _head.widening(joint.graph, num_fwd_outputs)[:_MOST_HEADS]
    for is_fine in (False, True):
        graph = joint.graph
        for root in roots:
            for is_early in (True, False):
                with contextlib.suppress(UnsuitableError):
                    graph = _split(graph, root.name, num_fwd_outputs, is_early, is_fine)
                    break
        if graph is joint.graph:
            return
        sum_in_place(graph)
        yield _torch.module(joint, graph)


def _split(whole: Graph, name: str, outputs: int, is_early: bool, is_fine: bool) -> Graph:
    graph = copy.deepcopy(whole)
    root = next((node for node in graph.nodes if node.name == name), None)
    if root is None:  # It was part of an earlier head.
        raise UnsuitableError
    spell_out(graph, _nodes.reachable([root], downstream=True))
    simplify(graph)
    if not root.users:  # It repeats another head.
        raise UnsuitableError
    head, forward = _head.follow(root), _head.needed_by_forward(graph, outputs)
    if is_early:
        rows = shape(root.args[-2])[-2:]
        has_weight = any(kind_of(n) == "product" and shape(n)[-2:] != rows for n in head.ends)
        if is_fine and has_weight:
            raise UnsuitableError
        scale_afterwards(head, forward)
        simplify(graph)
        head = _head.follow(root)
        forward = _nodes.reachable(head.members, downstream=False)
        for node in forward:
            if _torch.traced_side(node) == "backward":
                node.meta["partitioner_tag"] = "is_forward"
    write_chunks(head, _chunks(head, is_fine), forward)
    return graph


def _chunks(head: _head.Head, is_fine: bool) -> int:
    """A power of two. Chunks below half the weight's size would add traffic and save little."""
    *rows, narrow = map(_torch.traced_size, shape(head.root.args[-2]))
    count = math.prod(rows)
    chunks = min(max(1 << (2 * count // narrow - 1).bit_length(), 2), _MOST_COARSE)
    chunks = min(chunks * _FINER, _MOST_FINE) if is_fine else chunks
    while chunks * _LEAST_ROWS > count:
        chunks //= 2
    if chunks < 2:
        raise UnsuitableError
    return chunks
