"""Finds a loss head or an MLP by dataflow: a product that widens its rows, and all that stays wide.

From the product, frames spread to readers and to wide operands, until every path has ended in
something narrow. There is no region if an op mixes rows or a wide value is returned. A wide operand
that is not made row by row, such as random noise, stays whole and is read in tiles.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, Node

from tightfit_graph import _torch
from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._rewrites.regions import row_ops as ops
from tightfit_graph._rewrites.regions.region import Region
from tightfit_graph._rewrites.regions.row_ops import Frame, kind_of, shape
from tightfit_graph._rewrites.writer import UnsuitableError, same_shape

WIDENING = 2
"""The least factor of widening. Tiles leave the narrow input whole, so less would save little."""


def widening(graph: Graph, num_fwd_outputs: int) -> list[Node]:
    """Returns the forward's matmuls that could start a tile region, largest first.

    A region's root decides its tiles, so a layer must come before its adapter.
    """
    found = []
    for node in needed_by_forward(graph, num_fwd_outputs):
        if kind_of(node) == "product" and ops.is_matrix(node.args[-1]):
            sizes = [_torch.traced_size(side) for side in (shape(node.args[-1])[-2], *shape(node))]
            if None not in sizes and sizes[-1] >= WIDENING * sizes[0]:
                found.append((math.prod(sizes[1:]), sizes[0], node.name, node))
    return [node for *_, node in sorted(found, reverse=True)]


def needed_by_forward(graph: Graph, num_fwd_outputs: int) -> set[Node]:
    results = _nodes.results(graph)[:num_fwd_outputs]
    return _nodes.with_ancestors(node for node in results if isinstance(node, Node))


def is_head(root: Node) -> bool:
    """True if the matmul's result reaches a softmax or a reduction, and no other matmul."""
    found = before_products(root)
    readers = (user for node in found for user in node.users if _is_forward(user))
    if any(user not in found and not _nodes.is_size_query(user) for user in readers):
        return False
    return any(kind_of(node) in ("along", "reduce") for node in found)


def before_products(root: Node) -> set[Node]:
    """Returns the forward's descendants of `root`, up to the next matmul or attention."""

    def continues(user: Node) -> bool:
        name = _nodes.name(user.target)
        is_last = kind_of(user) == "product" or "attention" in name or "tightfit" in name
        return _is_forward(user) and not (is_last or _nodes.is_size_query(user))

    return _nodes.reachable([root], lambda node: filter(continues, node.users))


def feeds_attention(root: Node) -> bool:
    """True if the matmul makes queries, keys or values, which attention needs whole."""
    names = {_nodes.name(user.target) for node in before_products(root) for user in node.users}
    return any("attention" in name or name in ("aten.bmm", "tightfit.grid") for name in names)


def _is_forward(node: Node) -> bool:
    return _torch.traced_side(node) != "backward"


def follow(root: Node) -> Region:
    """Returns the tile region that starts at `root`. Raises `UnsuitableError` if there is none."""
    region = Region(root, {root: Frame(-1)})
    pending = [root]
    for node in pending:
        for other, frame in (*_wide_operands(region, node), *_readers(region, node)):
            if other not in region.frames:
                region.frames[other] = frame
                pending.append(other)
            elif region.frames[other] != frame and frame.axis is not None:
                raise UnsuitableError("holds the rows in two ways", other)
    for node in reversed(region.members):
        is_narrow = node in region.frames and region.frames[node].axis is None
        if is_narrow and _is_needless(region, node):
            del region.frames[node]
    for node in region.exits:
        if not _torch.surely_contiguous(_nodes.value(node)):
            raise UnsuitableError("gives a result that is not contiguous", node)
    return region


def _is_needless(region: Region, narrow: Node) -> bool:
    """True if the node neither reads nor feeds a wide value, and so can run on all rows at once."""
    frames = (region.frames.get(operand, Frame(None)) for operand in narrow.all_input_nodes)
    is_fed = any(frame.axis is not None for frame in frames)
    return not is_fed and not any(region.reads_tile(user, narrow) for user in narrow.users)


def _wide_operands(region: Region, node: Node) -> Iterator[tuple[Node, Frame]]:
    frame, kind = region.frames[node], kind_of(node)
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
    elif kind == "ranks" and frame.axis == -1:
        yield first, frame
    elif kind == "join" and _joins_along(node, frame):
        yield from ((part, frame) for part in tensor_operands(node))
    elif kind == "map" or (kind == "along" and _is_along(node, frame)):
        for operand in tensor_operands(node):
            sides = shape(operand)
            if is_wide(sides, frame.axis) and not ops.is_constant(operand):
                if not same_shape(sides, shape(node)):
                    raise UnsuitableError("broadcasts a wide operand", node)
                if frame.axis != -1 or not _is_outside(operand):
                    yield operand, frame
    else:
        raise UnsuitableError("makes a wide value, and not row by row", node)


def _readers(region: Region, node: Node) -> Iterator[tuple[Node, Frame]]:
    frame = region.frames[node]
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
        elif (kind == "join" and _joins_along(user, frame)) or (kind, frame.axis) == ("ranks", -1):
            yield user, frame
        elif kind == "along" and _is_along(user, frame):
            yield user, replace(frame, axis=None) if ops.short_name(user) == "gather" else frame
        elif kind == "reduce" and ops.dims(user) == {frame.axis}:
            yield user, replace(frame, axis=None)
        elif user.op == "output":
            if kind_of(region.root) == "ranks":  # Such logits cannot be left out and made later.
                continue
            raise UnsuitableError(
                'its logits are returned; if they are not needed, pass outputs=["loss"]'
                if is_head(region.root)
                else "a wide value of it is returned"
            )
        elif _is_end(user, node, frame.axis):
            region.ends[user] = node
        else:
            raise UnsuitableError("needs all the rows of a wide value at once", user)


def _is_outside(wide: Node) -> bool:
    """True for an input, a random draw, or a boolean mask computed from one of those."""
    kind = kind_of(wide)
    if kind == "reshape" or (kind == "map" and _nodes.value(wide).dtype == torch.bool):
        operands = [each for each in tensor_operands(wide) if _nodes.value(each).dim()]
        return len(operands) == 1 and _is_outside(operands[0])
    return wide.op == "placeholder" or _nodes.is_random(wide) or "random" in ops.short_name(wide)


def _joins_along(node: Node, frame: Frame) -> bool:
    rank = len(shape(node))
    return bool(_torch.arguments(node)["dim"] % rank - rank == frame.axis)


def _is_along(node: Node, frame: Frame) -> bool:
    """True if the op works along the wide dimension only, with at most one index per row."""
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
    if kind_of(user) != "product" or user.kwargs or user.args.count(wide) > 1:
        return False
    *bias, left, right = user.args
    if wide is left and axis == -1:
        return ops.is_matrix(right) and all(ops.is_one(math.prod(shape(b)[:-1])) for b in bias)
    is_summed = axis == (-2 if wide is left else -1) and ops.is_one(math.prod(sides[:-2]))
    return is_summed and not bias


def is_wide(sides: list[Any], axis: int | None) -> bool:
    """True if a tensor varies both from row to row and along a row."""
    if axis is None or len(sides) < -axis or ops.is_one(sides[axis]):
        return False
    return not ops.is_one(math.prod(ops.rows_of(sides, axis)))


def tensor_operands(node: Node) -> list[Node]:
    return [arg for arg in node.all_input_nodes if _nodes.is_tensor(arg)]
