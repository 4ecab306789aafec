"""Finds a loss head by dataflow: a product that widens its rows, and all that holds them wide.

From the product, frames spread to readers and to wide operands, until every path has ended in
something narrow. One op that mixes rows, or one wide value that is returned, and there is no head.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import Graph, Node

from tightfit_graph import _torch
from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._rewrites import row_ops as ops
from tightfit_graph._rewrites.row_ops import Frame, kind_of, shape
from tightfit_graph._rewrites.writer import UnsuitableError, same_shape

_WIDENING = 2
"""Chunks leave the narrow rows whole, so a product that widens them less would save little."""


@dataclass
class Head:
    root: Node
    frames: dict[Node, Frame] = field(default_factory=dict)
    """The values that are made a chunk at a time."""
    ends: dict[Node, Node] = field(default_factory=dict)
    """The products and sums that leave the rows narrow or add them up, with their wide operand."""

    @property
    def members(self) -> list[Node]:
        return [n for n in self.root.graph.nodes if n in self.frames or n in self.ends]

    @property
    def exits(self) -> list[Node]:
        """The members that something outside reads."""
        return [node for node in self.members if self.outside_users(node)]

    def outside_users(self, node: Node) -> list[Node]:
        return [
            user
            for user in node.users
            if node in self.ends or not (_nodes.is_size_query(user) or self.reads_chunk(user, node))
        ]

    def reads_chunk(self, user: Node, node: Node) -> bool:
        if node not in self.frames or (user not in self.frames and user not in self.ends):
            return False
        if self.frames[node].axis is not None:
            return True
        if user in self.ends or kind_of(user) == "product":
            return False
        sides, frame = self.layout(user)
        own = shape(node)
        is_aligned = same_shape([1] * (len(sides) - len(own)) + own, ops.rows_of(sides, frame.axis))
        return frame.cuts == self.frames[node].cuts and (is_aligned or kind_of(user) == "reshape")

    def layout(self, node: Node) -> tuple[list[Any], Frame]:
        """The shape and frame against which a member's operands are broadcast."""
        first: Any = node.args[0]
        reference = first if kind_of(node) in ("along", "reduce") and first in self.frames else node
        return shape(reference), self.frames[reference]


def widening(graph: Graph, num_fwd_outputs: int) -> list[Node]:
    """The forward's products that could start a head, largest first."""
    found = []
    for node in needed_by_forward(graph, num_fwd_outputs):
        if kind_of(node) == "product" and ops.is_matrix(node.args[-1]):
            sizes = [_torch.traced_size(side) for side in (shape(node.args[-1])[-2], *shape(node))]
            if None not in sizes and sizes[-1] >= _WIDENING * sizes[0]:
                found.append((math.prod(sizes[1:]), node.name, node))
    return [node for *_, node in sorted(found, reverse=True) if _is_reduced(node)]


def needed_by_forward(graph: Graph, num_fwd_outputs: int) -> set[Node]:
    results = _nodes.results(graph)[:num_fwd_outputs]
    return _nodes.reachable((node for node in results if isinstance(node, Node)), downstream=False)


def _is_reduced(root: Node) -> bool:
    """Whether the forward takes it to a softmax or the like before any other product."""
    found, pending = {root}, [root]
    for node in pending:
        for user in set(node.users) - found:
            if _torch.traced_side(user) == "backward" or _nodes.is_size_query(user):
                continue
            if kind_of(user) == "product" or "attention" in _nodes.name(user.target):
                return False
            found.add(user)
            pending.append(user)
    return any(kind_of(node) in ("along", "reduce") for node in found)


def follow(root: Node) -> Head:
    """Raises `UnsuitableError` if `root` starts no head."""
    head = Head(root, {root: Frame(-1)})
    pending = [root]
    for node in pending:
        for other, frame in (*_wide_operands(head, node), *_readers(head, node)):
            if other not in head.frames:
                head.frames[other] = frame
                pending.append(other)
            elif head.frames[other] != frame and frame.axis is not None:
                raise UnsuitableError("holds the rows in two ways", other)
    for node in reversed(head.members):
        if node in head.frames and head.frames[node].axis is None and _is_needless(head, node):
            del head.frames[node]
    for node in head.exits:
        if not _torch.surely_contiguous(_nodes.value(node)):
            raise UnsuitableError("gives a result that is not contiguous", node)
    return head


def _is_needless(head: Head, narrow: Node) -> bool:
    """It neither reads nor leads to a wide value, so it can run on all rows at once."""
    frames = (head.frames.get(operand, Frame(None)) for operand in narrow.all_input_nodes)
    is_fed = any(frame.axis is not None for frame in frames)
    return not is_fed and not any(head.reads_chunk(user, narrow) for user in narrow.users)


def _wide_operands(head: Head, node: Node) -> Iterator[tuple[Node, Frame]]:
    frame, kind = head.frames[node], kind_of(node)
    first: Any = node.args[0] if node.args else None
    if frame.axis is None:
        return
    if kind == "product":
        if frame.axis != -1 or node.kwargs or not ops.is_matrix(node.args[-1]):
            raise UnsuitableError("is no plain product of rows and a weight", node)
        if len(node.args) == 3 and is_wide(shape(first), -1):
            raise UnsuitableError("adds a wide value to a product", node)
    elif kind == "reshape":
        yield first, ops.reshaped(frame, shape(node), shape(first))
    elif kind == "permute":
        yield first, ops.permuted(frame, node, downstream=False)
    elif kind == "slice":
        yield first, ops.sliced(frame, node, towards_part=False)
    elif kind == "unslice":
        yield ops.part_of(node), ops.sliced(frame, node, towards_part=True)
    elif kind == "map" or (kind == "along" and _is_along(node, frame)):
        for operand in tensor_operands(node):
            sides = shape(operand)
            if is_wide(sides, frame.axis) and not ops.is_constant(operand):
                if not same_shape(sides, shape(node)):
                    raise UnsuitableError("broadcasts a wide operand", node)
                yield operand, frame
    else:
        raise UnsuitableError("makes a wide value, and not row by row", node)


def _readers(head: Head, node: Node) -> Iterator[tuple[Node, Frame]]:
    frame = head.frames[node]
    for user in node.users:
        kind = kind_of(user)
        if _nodes.is_size_query(user):
            continue
        if kind == "reshape":
            yield user, ops.reshaped(frame, shape(node), shape(user))
        elif kind == "map" and same_shape(shape(user), shape(node)):
            yield user, frame
        elif frame.axis is None:
            continue
        elif kind == "permute":
            yield user, ops.permuted(frame, user, downstream=True)
        elif kind in ("slice", "unslice"):
            yield user, ops.sliced(frame, user, towards_part=kind == "slice")
        elif kind == "along" and _is_along(user, frame):
            yield user, replace(frame, axis=None) if ops.short_name(user) == "gather" else frame
        elif kind == "reduce" and ops.dims(user) == {frame.axis}:
            yield user, replace(frame, axis=None)
        elif user.op == "output":
            raise UnsuitableError(
                'its logits are returned; if they are not needed, pass outputs=["loss"]'
            )
        elif _is_end(user, node, frame.axis):
            head.ends[user] = node
        else:
            raise UnsuitableError("needs all the rows of a wide value at once", user)


def _is_along(node: Node, frame: Frame) -> bool:
    """Whether it works along the wide side only, with one index for each row if it has indices."""
    index = _torch.arguments(node).get("index")
    narrow = ops.rows_of(shape(node.args[0]), frame.axis)
    indexed = [operand for operand in (index, *node.args[3:4]) if isinstance(operand, Node)]
    is_aligned = index is None or all(same_shape(shape(each), narrow) for each in indexed)
    return ops.dims(node) == {frame.axis} and is_aligned


def _is_end(user: Node, wide: Node, axis: int) -> bool:
    name, sides = ops.short_name(user), shape(wide)
    if name == "sum":
        rows = {i for i in range(-len(sides), 0) if i != axis and not ops.is_one(sides[i])}
        return rows <= ops.dims(user)
    if name not in ("mm", "bmm") or user.args[0] is user.args[1]:
        return False
    if wide is user.args[0] and axis == -1:
        return ops.is_matrix(user.args[1])
    return axis == (-2 if wide is user.args[0] else -1) and ops.is_one(math.prod(sides[:-2]))


def is_wide(sides: list[Any], axis: int | None) -> bool:
    """Whether a tensor varies both from row to row and along a row."""
    if axis is None or len(sides) < -axis or ops.is_one(sides[axis]):
        return False
    return not ops.is_one(math.prod(ops.rows_of(sides, axis)))


def tensor_operands(node: Node) -> list[Node]:
    return [arg for arg in node.all_input_nodes if isinstance(_nodes.value(arg), torch.Tensor)]
