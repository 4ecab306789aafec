"""Decomposes composite ops into the simpler ones that a tile region can hold."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch.fx import Graph, Node

from tightfit_graph import _torch
from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._rewrites.writer import Writer, aten

_NONE, _MEAN = 0, 1
_FILLS = {"aten.zeros_like": 0, "aten.new_zeros": 0, "aten.zeros": 0, "aten.ones_like": 1}


def spell_out(graph: Graph, near: set[Node]) -> None:
    """Decomposes the losses, splits and dropouts in `near`, and turns every fill into `full`."""
    write = Writer(graph)
    for node in [node for node in graph.nodes if _torch.is_op(node.target)]:
        name = _nodes.name(node.target)
        if node not in near and name not in _FILLS:
            continue
        write.like(node, before=node)
        if name in ("aten.nll_loss_forward", "aten.nll_loss2d_forward"):
            _replace_parts(node, _loss(write, _torch.arguments(node)))
        elif name in ("aten.nll_loss_backward", "aten.nll_loss2d_backward"):
            node.replace_all_uses_with(_loss_gradient(write, _torch.arguments(node)))
        elif name in ("aten.split", "aten.split_with_sizes"):
            _replace_parts(node, _slices(write, node))
        elif name == "aten.native_dropout" and _torch.surely_contiguous(_nodes.value(node)[0]):
            _spell_dropout(write, node)
        elif name in _FILLS and _torch.surely_contiguous(_nodes.value(node)):
            node.replace_all_uses_with(write.full(_nodes.value(node).shape, _FILLS[name], node))


def _replace_parts(node: Node, parts: Sequence[Node]) -> None:
    for user in list(node.users):
        user.replace_all_uses_with(parts[user.args[1]])  # type: ignore[index]
        node.graph.erase_node(user)
    node.graph.erase_node(node)


def _slices(write: Writer, split: Node) -> list[Node]:
    dim = _torch.arguments(split)["dim"]
    stops = accumulate((part.size(dim) for part in _nodes.value(split)), initial=0)
    return [write(aten.slice.Tensor, split.args[0], dim, *span) for span in pairwise(stops)]


def _spell_dropout(write: Writer, dropout: Node) -> None:
    """Decomposes a dropout. The mask is drawn whole, at a byte per element, without the input."""
    given, (_, mask) = _torch.arguments(dropout), _nodes.value(dropout)
    if given["train"] is False or not 0 < given["p"] < 1:
        return
    seed = write(aten.full.default, [], False, dtype=torch.bool, device=mask.device)
    kept = write(aten.bernoulli.p, write(aten.expand.default, seed, mask.shape), 1 - given["p"])

    def dropped(value: Any) -> Node:
        return write(aten.mul.Tensor, write(aten.mul.Tensor, value, kept), 1 / (1 - given["p"]))

    _replace_parts(dropout, [dropped(given["input"]), kept])
    for user in list(kept.users):
        if user.target is aten.native_dropout_backward.default:
            write.like(user, before=user)
            user.replace_all_uses_with(dropped(user.args[0]))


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
