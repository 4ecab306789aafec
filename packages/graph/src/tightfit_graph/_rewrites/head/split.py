"""Offers joint graphs in which the loss head runs in chunks of rows."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator

from torch.fx import Graph, GraphModule

from tightfit_graph import _torch
from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._fx.simplify import simplify
from tightfit_graph._rewrites.head import find as _head
from tightfit_graph._rewrites.head.chunks import write_chunks
from tightfit_graph._rewrites.head.early import scale_afterwards
from tightfit_graph._rewrites.head.primitives import spell_out
from tightfit_graph._rewrites.row_ops import kind_of, shape
from tightfit_graph._rewrites.sparse_sums import sum_in_place
from tightfit_graph._rewrites.writer import UnsuitableError, place_of

_MOST_COARSE, _MOST_FINE = 8, 32
"""Each chunk is compiled on its own, so their number is bounded."""
_FINER = _MOST_FINE // _MOST_COARSE
_LEAST_ROWS = 2
"""Torch treats a side of 1 apart, and a chunk must keep the shape of a matrix."""
_MOST_HEADS = 8
"""Each candidate costs a copy of the graph, and they are tried from the largest down."""


def split_loss(
    joint: GraphModule, *, num_fwd_outputs: int, on_refusal: Callable[[str], None] = lambda _: None
) -> Iterator[GraphModule]:
    """Rewritten copies of `joint`: none if it has no loss head, or else a fast and a small one.

    The first forms the head's gradients in forward, so that nothing is projected twice. The second
    has finer chunks, and never holds the gradient of the head's weight twice. `on_refusal` is told
    why each head that stays whole does.
    """
    roots = _head.widening(joint.graph, num_fwd_outputs)[:_MOST_HEADS]
    for is_fine in (False, True):
        graph = joint.graph
        for root in roots:
            try:
                graph = _early_or_late(graph, root.name, num_fwd_outputs, is_fine)
            except _DoneAlreadyError:
                continue
            except UnsuitableError as reason:
                if not is_fine:
                    on_refusal(f"The loss head at {place_of(root)} stays whole: {reason}.")
        if graph is joint.graph:
            return
        sum_in_place(graph)
        yield _torch.module(joint, graph)


class _DoneAlreadyError(Exception):
    """The product is a part of an earlier head, or repeats one."""


def _early_or_late(whole: Graph, name: str, outputs: int, is_fine: bool) -> Graph:
    with contextlib.suppress(UnsuitableError):
        return _split(whole, name, outputs, is_early=True, is_fine=is_fine)
    return _split(whole, name, outputs, is_early=False, is_fine=is_fine)


def _split(whole: Graph, name: str, outputs: int, is_early: bool, is_fine: bool) -> Graph:
    graph = copy.deepcopy(whole)
    root = next((node for node in graph.nodes if node.name == name), None)
    if root is None:
        raise _DoneAlreadyError
    spell_out(graph, _nodes.reachable([root], downstream=True))
    simplify(graph)
    if not root.users:
        raise _DoneAlreadyError
    head, forward = _head.follow(root), _head.needed_by_forward(graph, outputs)
    if is_early:
        rows = shape(root.args[-2])[-2:]
        has_weight = any(kind_of(n) == "product" and shape(n)[-2:] != rows for n in head.ends)
        if is_fine and has_weight:
            raise UnsuitableError("the small form would hold its weight's gradient twice")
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
        raise UnsuitableError("it has too few rows")
    return chunks
