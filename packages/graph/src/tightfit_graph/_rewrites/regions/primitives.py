"""Decomposes composite ops into the simpler ones that a tile region can hold."""

from itertools import accumulate, pairwise
from typing import Any

import torch
from torch.fx import Graph, Node

from tightfit_graph import _torch
from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._rewrites.writer import Writer, aten, replace_parts

_NONE, _MEAN = 0, 1
_FILLS: dict[str, int | None]
_FILLS = {"aten.zeros_like": 0, "aten.new_zeros": 0, "aten.zeros": 0, "aten.ones_like": 1}
_FILLS |= {"aten.full_like": None}


def spell_out(graph: Graph, near: set[Node]) -> None:
    """Decomposes the losses, splits and maxima in `near`, and turns every fill into `full`."""
    write = Writer(graph)
    for node in [node for node in graph.nodes if _torch.is_op(node.target)]:
        name = _nodes.name(node.target)
        if node not in near and name not in _FILLS:
            continue
        write.like(node, before=node)
        if name in ("aten.nll_loss_forward", "aten.nll_loss2d_forward"):
            replace_parts(node, _loss(write, _torch.arguments(node)))
        elif name in ("aten.nll_loss_backward", "aten.nll_loss2d_backward"):
            node.replace_all_uses_with(_loss_gradient(write, _torch.arguments(node)))
        elif name in ("aten.split", "aten.split_with_sizes"):
            replace_parts(node, _slices(write, node))
        elif node.target is aten.max.dim:
            replace_parts(node, _highest(write, node))
        elif name in _FILLS and write.can_make(_nodes.value(node)):
            fill = node.args[1] if _FILLS[name] is None else _FILLS[name]
            node.replace_all_uses_with(write.full(_nodes.value(node).shape, fill, node))
            graph.erase_node(node)


def _slices(write: Writer, split: Node) -> list[Node]:
    dim = _torch.arguments(split)["dim"]
    stops = accumulate((part.size(dim) for part in _nodes.value(split)), initial=0)
    return [write(aten.slice.Tensor, split.args[0], dim, *span) for span in pairwise(stops)]


def _highest(write: Writer, node: Node) -> list[Node]:
    source, dim, *keeps = node.args
    values = write(aten.amax.default, source, [dim], *keeps, **node.kwargs)
    return [values, write(aten.argmax.default, *node.args, **node.kwargs)]


def _loss(write: Writer, given: dict[str, Any]) -> tuple[Node, Node]:
    """Returns the negative log likelihood, and the total weight of the rows that count."""
    counts, index, weight = _labels(write, given)
    picked = write(aten.gather.default, given["self"], 1, index)
    zero = write.full([], 0, picked)
    losses = write(aten.where.self, counts, write(aten.mul.Tensor, picked, weight), zero)
    losses = write(aten.neg.default, losses)
    total = write(aten.sum.default, write(aten.where.self, counts, weight, zero))
    if given["reduction"] == _NONE:
        return write.reshape(losses, _nodes.value(given["target"]).shape), total
    loss = write(aten.sum.default, losses)
    return write(aten.div.Tensor, loss, total) if given["reduction"] == _MEAN else loss, total


def _loss_gradient(write: Writer, given: dict[str, Any]) -> Node:
    counts, index, weight = _labels(write, given)
    gradient = given["grad_output"]
    if given["reduction"] == _NONE:
        gradient = write(aten.unsqueeze.default, gradient, 1)
    elif given["reduction"] == _MEAN:
        gradient = write(aten.div.Tensor, gradient, given["total_weight"])
    gradient = write(aten.mul.Tensor, write(aten.neg.default, gradient), weight)
    gradient = write(aten.where.self, counts, gradient, write.full([], 0, given["self"]))
    zeros = write.full(_nodes.value(given["self"]).shape, 0, given["self"])
    return write(aten.scatter.src, zeros, 1, index, gradient)


def _labels(write: Writer, given: dict[str, Any]) -> tuple[Node, Node, Node]:
    """Returns for each row: whether it counts, a label that is safe to index, and its weight."""
    labels = write.cast(write(aten.unsqueeze.default, given["target"], 1), torch.int64)
    counts = write(aten.ne.Scalar, labels, given["ignore_index"])
    index = write(aten.where.self, counts, labels, write.full([], 0, labels))
    if given["weight"] is None:
        return counts, index, write.full([], 1, given["self"])
    return counts, index, write(aten.index.Tensor, given["weight"], [index])
