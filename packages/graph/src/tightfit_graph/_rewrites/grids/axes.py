"""Which dimensions of an op's operands and result correspond, so that it can run on tiles.

A label says how one dimension is cut; `_runs/grid.py` lists them. Given the labels of some of an
op's tensors, `Axes.tiling` finds those of the others.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from tightfit_graph import _torch
from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._rewrites.regions import row_ops as ops
from tightfit_graph._rewrites.regions.row_ops import is_one, kind_of, shape, short_name
from tightfit_graph._runs.grid import KEYS, ROWS, WIDER

Labels = tuple[str, ...]
Tiling = dict[Node, Labels]
"""The labels of an op's result, under the op's own node, and of each tensor that it reads."""
_Dims = list[Hashable]
"""A name for each dimension of a tensor. Dimensions with one name correspond, and None to none."""

EXPERTS = "e"
FILLS = frozenset({"full", "full_like", "scalar_tensor"})
_ALONG = frozenset({"_safe_softmax", "any", "all"})
_SCATTERS = {
    "index_put": "values",
    "_unsafe_index_put": "values",
    "_unsafe_masked_index_put_accumulate": "values",
    "embedding_dense_backward": "grad_output",
}
"""The ops that add rows into a table, with the name of the argument that has the rows."""


def _by_expert(left: torch.Tensor, right: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    return left.new_empty([*ends.shape[: right.dim() == 2], left.size(0), right.size(-1)])


BY_EXPERT = _torch.plain_op(
    "by_expert", "(Tensor a, Tensor b, Tensor c) -> Tensor", None, _by_expert
)
"""`_grouped_mm` for any dtype. It never runs: it is in a graph only until a loop replaces it."""


@dataclass(frozen=True)
class _Signature:
    dims: list[tuple[Node, _Dims]]
    whole: frozenset[Hashable] = frozenset()
    """The dimensions along which the op needs every element. Of the axes, only keys may be one."""


@dataclass(frozen=True)
class Axes:
    sizes: Mapping[str, Any]
    """The whole size of each axis, the outer ones first."""
    ends: Node | None = None
    """For experts, the end of each one's rows. A matmul that groups them otherwise has no tiles."""

    @property
    def outer(self) -> str:
        return "".join(axis for axis in self.sizes if axis not in (ROWS, KEYS))

    def tiling(self, node: Node, known: Tiling) -> Tiling | None:
        """Returns the labels of all the op's tensors, or None if it cannot run on such tiles."""
        if _torch.checkpoint_tag(node) == "MUST_SAVE" or not _nodes.is_tensor(node):
            return None
        if is_grouped(node) and node.args[2] is not self.ends:
            return None
        if kind_of(node) == "reshape":
            return self._reshaped(node, known)
        if kind_of(node) in ("slice", "unslice", "join") and self._is_along_keys(node, known):
            return self._resized(node, known)
        if (signature := _signature(node)) is None:
            return None
        found: dict[Hashable, str] = {EXPERTS: EXPERTS} if EXPERTS in self.sizes else {}
        for tensor, dims in (each for each in signature.dims if each[0] in known):
            for dim, label in zip(dims, known[tensor], strict=True):
                if (dim is None and label) or found.setdefault(dim, label) != label:
                    return None
        if any(found.get(dim, "") not in ("", KEYS, WIDER) for dim in signature.whole):
            return None
        wide, dims = signature.dims[kind_of(node) == "reduce"]
        if dims and dims[-1] not in found and kind_of(node) in ("map", "along", "reduce"):
            found[dims[-1]] = self.label_of(shape(wide)[-1])  # A row's statistic meets the keys.
        tiling: Tiling = {}
        for tensor, dims in signature.dims:
            labels = tuple("" if dim is None else found.get(dim, "") for dim in dims)
            if tiling.setdefault(tensor, labels) != labels:
                return None
        return tiling

    def label_of(self, side: Any) -> str:
        """Returns the label of a dimension that starts with the keys, or "" if it is too short."""
        more = self.beyond_keys(side)
        return "" if more is None or more < 0 else WIDER if more else KEYS

    def beyond_keys(self, size: Any) -> int | None:
        """Returns by how much a size exceeds the number of keys, if that is a constant."""
        if KEYS not in self.sizes:
            return None
        more = _torch.expression(size - self.sizes[KEYS])
        return int(more) if isinstance(more, int) or more.is_number else None

    def _reshaped(self, node: Node, known: Tiling) -> Tiling | None:
        source = node.all_input_nodes[0]
        given, other = (node, source) if node in known else (source, node)
        if _nodes.value(node).dtype != _nodes.value(source).dtype:
            return None
        atoms = [
            (axis, self.sizes[axis] if len(label) > 1 else side)
            for label, side in zip(known[given], shape(given), strict=True)
            for axis in label or ([] if is_one(side) else [""])
        ]
        labels = []
        for side in shape(other):
            taken, size = list[str](), 1
            while atoms and not _torch.surely(size == side):
                axis, factor = atoms.pop(0)
                taken, size = [*taken, axis], size * factor
            is_merged = len(taken) < 2 or (all(taken) and "".join(taken) in self.outer)
            if not (is_merged and _torch.surely(size == side)):
                return None
            labels.append("".join(taken))
        return {given: known[given], other: tuple(labels)}

    def _is_along_keys(self, node: Node, known: Tiling) -> bool:
        is_keys = any(labels[-1] in (KEYS, WIDER) for labels in known.values())
        return is_keys and _dim(node) == -1

    def _resized(self, node: Node, known: Tiling) -> Tiling | None:
        """Labels an op that adds columns after the keys, or takes either those or the keys."""
        (first, *others), leading = tensors_read(node), {each[:-1] for each in known.values()}
        if len(leading) > 1 or any(len(shape(each)) != len(shape(node)) for each in others):
            return None
        if kind_of(node) == "join":
            is_plain = self.label_of(shape(first)[-1]) == KEYS
            is_plain = is_plain and not any(self.label_of(shape(each)[-1]) for each in others)
        else:
            is_slice, given = kind_of(node) == "slice", _torch.arguments(node)
            whole, part = (first, node) if is_slice else (node, [first, *others][-1])
            start, side = number(given["start"] or 0), shape(whole)[-1]
            start = start + side if _torch.surely(start < 0) else start
            is_keys = _torch.surely(start == 0) and self.label_of(shape(part)[-1])
            is_plain = given["step"] == 1 and bool(is_keys or self.label_of(start))
        (lead,) = leading
        tiling = {x: (*lead, self.label_of(shape(x)[-1])) for x in (node, first, *others)}
        return tiling if is_plain and known.items() <= tiling.items() else None


def number(argument: Any) -> Any:
    """Returns an argument's value if it is a node, and else the argument."""
    return _nodes.value(argument) if isinstance(argument, Node) else argument


def tensors_read(node: Node) -> list[Node]:
    """Returns the tensors whose values an op reads."""
    if short_name(node) in FILLS:
        return []
    tensors = [each for each in node.all_input_nodes if _nodes.is_tensor(each)]
    return [each for each in tensors if not (is_grouped(node) and each is node.args[2])]


def is_grouped(node: Node) -> bool:
    """True for a matmul whose rows are sorted by expert, given the end of each expert's rows."""
    is_named = short_name(node) == "_grouped_mm" or node.target is BY_EXPERT
    return is_named and len(node.args) == 3 and not node.kwargs and _nodes.is_tensor(node.args[2])


def added_rows(node: Node) -> Node | None:
    """Returns the rows that an op adds into a table of zeros, or None if it is no such op."""
    if short_name(node) not in _SCATTERS:
        return None
    given = _torch.arguments(node)
    is_sum = given.get("accumulate", True) and not given.get("scale_grad_by_freq")
    is_new = "self" not in given or ops.is_zeros(given["self"])
    return given[_SCATTERS[short_name(node)]] if is_sum and is_new else None


def _dim(node: Node) -> int:
    rank = len(shape(node))
    return int(_torch.arguments(node)["dim"] % rank - rank)


def _aligned(tensor: Node, dims: _Dims) -> tuple[Node, _Dims]:
    """Names a tensor's dimensions as those that it is broadcast against."""
    sides = shape(tensor)
    own = dims[len(dims) - len(sides) :]
    return tensor, [None if is_one(side) else dim for side, dim in zip(sides, own, strict=True)]


def _signature(node: Node) -> _Signature | None:
    """Returns how an op's dimensions correspond, the result's first."""
    name, kind, read = short_name(node), kind_of(node), tensors_read(node)
    own: _Dims = list(range(-len(shape(node)), 0))
    if is_grouped(node):
        return _grouped(node, *read)
    if name in ("bmm", "baddbmm"):
        left, right = node.args[-2:]
        factors: Any = [(left, [-3, -2, "summed"]), (right, [-3, "summed", -1])]
        biases = [_aligned(each, own) for each in read[: len(node.args) - 2]]
        return _Signature([_aligned(node, own), *(_aligned(*each) for each in factors), *biases])
    if name in ("embedding", "index", "_unsafe_index") or added_rows(node):
        return _lookup(node)
    if kind == "permute":
        order = [dim - len(own) for dim in ops.order_of(node)]
        return _Signature([_aligned(node, list(order)), _aligned(read[0], own)])
    if kind == "map" or name in FILLS:
        return _Signature([_aligned(each, own) for each in (node, *read)])
    if kind == "reduce" or name in ("any", "all"):
        source, along = list(range(-len(shape(read[0])), 0)), ops.dims(node)
        is_kept = len(source) == len(own)
        result: _Dims = [dim for dim in source if is_kept or dim not in along]
        whole = frozenset(() if name == "sum" else along)
        return _Signature([_aligned(node, result), _aligned(read[0], list(source))], whole)
    if kind in ("along", "slice", "unslice", "join") or name in _ALONG:
        return _along(node, read, own)
    return None


def _along(node: Node, read: list[Node], own: _Dims) -> _Signature | None:
    """Describes an op that works along one dimension, and keeps each other as it is."""
    dim, found = _dim(node), []
    for tensor in (node, *read):
        sides, others = shape(tensor), shape(node)
        if len(sides) != len(others):
            return None
        is_same = _torch.surely(sides.pop(dim) == others.pop(dim))
        if not all(_torch.surely(a == b) for a, b in zip(sides, others, strict=True)):
            return None
        # A slice needs its bounds changed to work along the keys, which `_resized` sees to.
        is_tied = is_same and kind_of(node) in ("along", None) and short_name(node) != "gather"
        found.append(_aligned(tensor, [d if d != dim or is_tied else None for d in own]))
    return _Signature(found, frozenset({dim}))


def _grouped(node: Node, left: Node, right: Node) -> _Signature | None:
    if (len(shape(left)), len(shape(right))) == (2, 3):
        return _Signature([(node, [0, 2]), (left, [0, 1]), (right, [EXPERTS, 1, 2])])
    if (len(shape(left)), len(shape(right))) == (2, 2):
        return _Signature([(node, [EXPERTS, 1, 2]), (left, [1, 0]), (right, [0, 2])])
    return None


def _lookup(node: Node) -> _Signature | None:
    """Describes an op that reads rows of a table by index, or adds rows into a table."""
    given, rows = _torch.arguments(node), added_rows(node)
    indices = given["indices"] if isinstance(given["indices"], list | tuple) else [given["indices"]]
    if any(each is None or _nodes.value(each).dtype != torch.int64 for each in indices):
        return None
    table, rows = (node, rows) if rows else (given.get("self") or given["weight"], node)
    width, rank = len(shape(table)) - len(indices), len(shape(rows))
    if rank - width != max(len(shape(each)) for each in indices):
        return None
    dims: _Dims = list(range(-rank, 0))
    of_table = [*[None] * len(indices), *dims[rank - width :]]
    named = {each: _aligned(each, dims[: rank - width])[1] for each in indices}
    named |= {table: _aligned(table, of_table)[1], rows: _aligned(rows, dims)[1]}
    if table is node:
        named |= {given["self"]: named[node]} if "self" in given else {}
        named |= dict([_aligned(given["mask"], dims)]) if "mask" in given else {}
    return _Signature([(node, named.pop(node)), *named.items()])
