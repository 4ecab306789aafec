"""Makes a loss head's backward independent of the incoming gradient, so it can run in forward.

If the incoming gradient reaches the head through one scalar, and the head's backward is linear in
that scalar, then the gradients can be computed for a scalar of 1 and multiplied later.
"""

import math
from typing import Any

import torch
from torch.fx import Node, map_arg

from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._rewrites.regions import row_ops as ops
from tightfit_graph._rewrites.regions.region import Region
from tightfit_graph._rewrites.regions.rows import Rows
from tightfit_graph._rewrites.writer import UnsuitableError, Writer, aten

_SCALES_WITH_FIRST = frozenset(
    {"_to_copy", "convert_element_type", "expand", "neg", "sum", "mean", "div", "slice", "gather"}
    | {"slice_backward", "tanh_backward", "sigmoid_backward"}
    | {"_log_softmax_backward_data", "_softmax_backward_data"}
)
_SUMS = {
    **dict.fromkeys(("add", "sub", "slice_scatter"), (0, 1)),
    **dict.fromkeys(("scatter", "scatter_add"), (0, 3)),
    "where": (1, 2),
    "masked_fill": (0, 2),
}
"""For ops that add or select, the operands that must each be scaled or be zero."""


def scale_afterwards(head: Region, forward: set[Node]) -> None:
    """Moves the scaling after the head's backward. The caller must then find the region again."""
    graph = head.root.graph
    # Without the loss scale, small float16 gradients would underflow.
    if any(_nodes.value(node).dtype == torch.float16 for node in head.members):
        raise UnsuitableError("float16 gradients need their loss scale")
    tangents = filter(_nodes.is_backward_input, graph.nodes)
    exits = [node for node in head.exits if node not in forward]
    flow = _nodes.with_descendants(tangents) & _nodes.with_ancestors(exits)
    unfinished = _nodes.with_descendants(node for node in head.exits if node in forward)
    for scale in (node for node in graph.nodes if node in flow and _is_scalar(node)):
        scaled = _nodes.with_descendants([scale]) & flow
        inner = [node for node in graph.nodes if node in scaled and node is not scale]
        given = {arg for node in inner for arg in node.all_input_nodes} - scaled
        is_ready = given.isdisjoint(flow) and (given & unfinished).issubset(head.frames)
        reaches_every_exit = flow.intersection(exits) <= scaled
        if is_ready and reaches_every_exit and all(_scales(n, scaled) for n in inner):
            _rewrite(head, scale, inner, exits)
            return
    raise UnsuitableError("its backward is not linear in one scalar")


def separate_returned(head: Region) -> None:
    """Takes the gradient of returned logits out of the head, so that the loss's can come early.

    It goes through a copy of the linear ops that follow it, and is added to their results. The
    caller must then find the region again.
    """
    write, members = Writer(head.root.graph), head.members
    for total in (node for node in members if node.target is aten.add.Tensor and not node.kwargs):
        terms = sorted(total.all_input_nodes, key=lambda term: term in head.frames)
        if not _nodes.is_backward_input(_nodes.base_of(terms[0])) or terms[-1] not in head.frames:
            continue
        scaled = _nodes.reachable([total], lambda x: (u for u in x.users if head.reads_tile(u, x)))
        after = sorted(scaled - {total})
        if not all(_scales(node, scaled) for node in after):
            raise UnsuitableError("its backward is not linear in the gradient of its logits")
        copies, readers = {total: terms[0]}, {node: head.outside_users(node) for node in after}
        for node in after:
            write.like(node, before=node.next)
            args, kwargs = map_arg((node.args, node.kwargs), lambda arg: copies.get(arg, arg))  # noqa: B023
            copies[node] = write(node.target, *args, **kwargs)
            both = write(aten.add.Tensor, node, copies[node]) if readers[node] else node
            for user in readers[node]:
                user.replace_input_with(node, both)
        total.replace_all_uses_with(terms[-1])
        return


def _rewrite(head: Region, scale: Node, inner: list[Node], exits: list[Node]) -> None:
    graph = scale.graph
    write = Writer(graph)
    write.like(inner[0], before=inner[0])
    copies = {scale: write.full([], 1, scale)}
    entries = _entries(head, inner)
    for node in inner:
        with graph.inserting_before(node):
            copies[node] = graph.node_copy(node, lambda arg: copies.get(arg, arg))
    for node in (node for node in inner if node in exits):
        write.like(node, before=node)
        leaks = [_leaks(write, head, copies[each], each, node) for each in entries if each < node]
        first, second = _factors(write, scale, leaks)
        second = write.cast(second, _nodes.value(node).dtype)
        result = write(aten.mul.Tensor, write(aten.mul.Tensor, copies[node], first), second)
        node.replace_all_uses_with(result)


def _entries(head: Region, inner: list[Node]) -> list[Node]:
    """Returns the narrow values through which the incoming gradient reaches the wide ones."""
    wide = [node for node in inner if head.frames.get(node, ops.Frame(None)).axis is not None]
    after = _nodes.with_descendants(wide)
    return [node for node in inner if node not in after and not after.isdisjoint(node.users)]


def _leaks(write: Writer, head: Region, unscaled: Node, entry: Node, end: Node) -> Node:
    """Adds a test of whether scaling turned a 0 of `entry` into NaN, per row if `end` has rows."""
    was_zero, is_not = write(aten.eq.Scalar, unscaled, 0), write(aten.ne.Scalar, entry, 0)
    leaks, wide = write(aten.logical_and.default, was_zero, is_not), head.ends.get(end)
    users = (each for each in entry.users if each in head.frames)
    user = next((each for each in users if ops.kind_of(each) in ("map", "along")), None)
    is_left = ops.kind_of(end) == "product" and wide is end.args[-2]
    if not (user and wide and is_left and head.frames[wide].axis == -1):
        return write(aten.any.default, leaks)
    sides, frame = head.layout(user)
    if frame.axis is not None and -frame.axis <= len(ops.shape(entry)):
        leaks = write(aten.any.dim, leaks, frame.axis, True)
    leaks = write(aten.expand.default, leaks, ops.rows_of(sides, frame.axis))
    leaks = write.reshape(leaks, [math.prod(ops.shape(leaks)), 1])
    if frame.cuts != head.frames[wide].cuts:
        rows = Rows(write, head.root, head.rows, 1)
        spread = rows.spread(leaks, frame.cuts), rows.are_real(frame.cuts)
        leaks = rows.cut(write(aten.logical_and.default, *spread), head.frames[wide].cuts)
    return write.reshape(leaks, [*ops.shape(end)[:-1], 1])


def _factors(write: Writer, scale: Node, leaks: list[Node]) -> tuple[Node, Node]:
    """Returns two factors whose product is `scale`. If `scale` is finite, the second is 1.

    Eager masks the ignored rows after it has scaled them, so they stay 0 under a scale of inf or
    NaN. Where nothing `leaks`, two huge factors replace such a scale: they leave a 0 alone, and
    take anything else to inf.
    """
    is_wild = write(aten.ne.Scalar, write(aten.mul.Tensor, scale, 0), 0)
    _, exponent = math.frexp(torch.finfo(_nodes.value(scale).dtype).max)
    huge = write.full([], 2.0 ** (exponent - 1), scale)  # A power of two survives bfloat16.
    second = huge
    for each in leaks:
        second = write(aten.where.self, each, scale, second)
    return (
        write(aten.where.self, is_wild, huge, scale),
        write(aten.where.self, is_wild, second, write.full([], 1, scale)),
    )


def _is_scalar(node: Node) -> bool:
    value = _nodes.value(node)
    return isinstance(value, torch.Tensor) and value.dim() == 0 and value.is_floating_point()


def _scales(node: Node, scaled: set[Node]) -> bool:
    """True if multiplying the node's `scaled` operands by a number multiplies its result alike."""
    name, kind = ops.short_name(node), ops.kind_of(node)
    if kind is None or not _nodes.value(node).is_floating_point():
        return False
    args: Any = node.args
    if any(isinstance(arg, Node) and arg in scaled for arg in node.kwargs.values()):
        return False
    places = {i for i, arg in enumerate(args) if isinstance(arg, Node) and arg in scaled}
    if name in _SUMS:
        terms = _SUMS[name]
        return places <= set(terms) and all(i in places or ops.is_zeros(args[i]) for i in terms)
    if name in ("mul", "mm", "bmm"):
        return len(places) == 1
    if name == "fma":
        return places in ({0, 2}, {1, 2})
    is_linear = kind in ("reshape", "permute") or name in _SCALES_WITH_FIRST
    return is_linear and places == {0} and not node.kwargs.get("rounding_mode")
