"""The ops that treat each row of a wide tensor alone, and how each moves the rows about."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch.fx import Node

from tightfit_graph import _torch
from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._rewrites.regions.columns import GATHER_COLUMNS
from tightfit_graph._rewrites.writer import UnsuitableError, same_shape

Kind = Literal[
    "map", "reshape", "permute", "along", "reduce", "slice", "unslice", "join", "product", "ranks"
]

_KINDS: dict[Kind, str] = {
    "map": "_to_copy convert_element_type expand masked_fill where fma",
    "reshape": "view _unsafe_view reshape squeeze unsqueeze clone alias detach",
    "permute": "permute transpose t",
    "along": "_log_softmax _softmax _log_softmax_backward_data _softmax_backward_data "
    "gather scatter scatter_add",
    "reduce": "sum mean amax amin argmax logsumexp",
    "slice": "slice",
    "unslice": "slice_backward slice_scatter",
    "join": "cat",
    "product": "mm addmm bmm",
}
_KIND_OF = {name: kind for kind, names in _KINDS.items() for name in names.split()}


@dataclass(frozen=True)
class Cut:
    """A slice of rows: of every `side` blocks of `block` rows, `kept` remain, from `start` on."""

    key: tuple[Any, ...]
    side: Any = field(compare=False)
    block: Any = field(compare=False)
    start: Any = field(compare=False)
    kept: Any = field(compare=False)


@dataclass(frozen=True)
class Frame:
    """How a tensor lays out a region's rows: in order, without the rows that `cuts` slice off."""

    axis: int | None
    """The wide dimension, counted from the end. None if the tensor has one element per row."""
    cuts: tuple[Cut, ...] = ()


def short_name(node: Node) -> str:
    library, _, name = _nodes.name(node.target).partition(".")
    return name if _torch.is_op(node.target) and library in ("aten", "prims") else ""


def kind_of(node: Node) -> Kind | None:
    if node.target is GATHER_COLUMNS:
        return "ranks"
    if not short_name(node) or not _nodes.is_tensor(node):
        return None
    if _torch.written(node) or _nodes.is_random(node):
        return None
    if _torch.checkpoint_tag(node) == "MUST_SAVE":  # A loop's backward would make it again.
        return None
    is_pointwise = torch.Tag.pointwise in _torch.tags(node)
    return _KIND_OF.get(short_name(node), "map" if is_pointwise else None)


def shape(node: Any) -> list[Any]:
    return list(_nodes.value(node).shape)


def traced(size: Any) -> int:
    """Returns a size's traced value, or 0 if it is data-dependent."""
    return int(_torch.traced_size(size) or 0)


def is_one(size: Any) -> bool:
    return _torch.surely(size == 1)


def rows_of(sides: list[Any], axis: int | None) -> list[Any]:
    """Returns the shape `sides` with its wide dimension set to 1."""
    return [1 if i - len(sides) == axis else side for i, side in enumerate(sides)]


def dims(node: Node) -> set[int]:
    """Returns the dimensions that an op works along, counted from the end."""
    given = _torch.arguments(node)
    rank = len(shape(node.args[0]))
    found = given.get("dim")
    listed = [found] if isinstance(found, int) else found or range(rank)
    return {dim % rank - rank for dim in listed}


def reshaped(frame: Frame, source: list[Any], target: list[Any]) -> Frame:
    """Returns the frame after a reshape, which must leave the wide dimension whole."""
    if frame.axis is None:
        return frame
    for axis in range(-len(target), 0):
        before, after = (
            [math.prod(s[:a]), s[a]] for s, a in ((source, frame.axis), (target, axis))
        )
        if same_shape(before, after):
            return replace(frame, axis=axis)
    raise UnsuitableError("a reshape cuts up its wide side")


def order_of(permutation: Node) -> list[int]:
    """Returns the operand's dimension for each dimension of a `permute`, `transpose` or `t`."""
    given: Any = permutation.args[1:]
    order = list(range(len(shape(permutation))))
    if short_name(permutation) == "permute":
        return [order[dim] for dim in given[0]]
    one, other = given or (0, -1)
    order[one], order[other] = order[other], order[one]
    return order


def permuted(frame: Frame, node: Node, downstream: bool) -> Frame:
    """Returns the frame across a permutation, which must leave the rows in order."""
    sides, order = shape(node.args[0]), order_of(node)
    rank = len(sides)
    if frame.axis is None:
        raise UnsuitableError("permutes a value that is not wide", node)
    wide = frame.axis % rank if downstream else order[frame.axis]
    rest = [dim for dim in order if dim != wide and not is_one(sides[dim])]
    if rest != sorted(rest):
        raise UnsuitableError("changes the order of the rows", node)
    return replace(frame, axis=(order.index(wide) if downstream else wide) - rank)


def sliced(frame: Frame, node: Node, towards_part: bool) -> Frame:
    """Returns the frame of a slice given that of the whole if `towards_part`, or the reverse."""
    given = _torch.arguments(node)
    if frame.axis is None or given["step"] != 1:
        raise UnsuitableError("takes a slice with a step, or of a narrow value", node)
    whole, part = (node.args[0], node) if kind_of(node) == "slice" else (node, part_of(node))
    (dim,) = dims(node)
    if dim == frame.axis or same_shape(shape(whole), shape(part)):
        return frame
    start, side = given["start"] or 0, shape(whole)[dim]
    start = _nodes.value(start) if isinstance(start, Node) else start
    if not _torch.surely(start >= 0):
        start = side + start
    kept, block = shape(part)[dim], math.prod(rows_of(shape(whole), frame.axis)[dim:][1:])
    if not (_torch.surely(start >= 0) and _torch.surely(start + kept <= side)):
        raise UnsuitableError("takes a slice whose bounds are not known", node)
    cut = Cut(tuple(map(_torch.expression, (side, block, start, kept))), side, block, start, kept)
    if towards_part:
        return replace(frame, cuts=(*frame.cuts, cut))
    if frame.cuts[-1:] != (cut,):
        raise UnsuitableError("fills in other rows than were sliced off", node)
    return replace(frame, cuts=frame.cuts[:-1])


def part_of(unslice: Node) -> Any:
    """Returns the tensor that an `unslice` op surrounds with zeros."""
    if short_name(unslice) == "slice_backward":
        return unslice.args[0]
    if not is_zeros(unslice.args[0]):
        raise UnsuitableError("writes a slice into more than zeros", unslice)
    return unslice.args[1]


def is_constant(node: Node) -> bool:
    return short_name(node) in ("full", "scalar_tensor") and not isinstance(fill(node), Node)


def fill(constant: Node) -> Any:
    return constant.args[short_name(constant) == "full"]


def is_zeros(argument: Any) -> bool:
    if isinstance(argument, Node):
        return is_constant(argument) and fill(argument) == 0
    return bool(argument == 0)


def is_matrix(operand: Any) -> bool:
    """True if a matmul's operand is one matrix: it has no batch, or is the same across it."""
    value = _nodes.value(operand)
    return value.dim() == 2 or is_one(value.shape[0]) or _torch.surely(value.stride(0) == 0)
