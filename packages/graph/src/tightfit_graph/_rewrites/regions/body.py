"""Builds a loop body: a tile region's ops for one tile, in which every value is a matrix."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node, map_arg

from tightfit_graph import _torch
from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._fx.programs import ADD_PRODUCT
from tightfit_graph._rewrites.regions import row_ops as ops
from tightfit_graph._rewrites.regions.columns import write_gather
from tightfit_graph._rewrites.regions.region import Region
from tightfit_graph._rewrites.regions.row_ops import Frame, kind_of, shape
from tightfit_graph._rewrites.regions.rows import Cuts, Rows
from tightfit_graph._rewrites.regions.wide import is_wide
from tightfit_graph._rewrites.writer import UnsuitableError, Writer, aten


class Body:
    """The body of a tile loop. `outer` adds the matrices that it reads to the enclosing graph."""

    def __init__(self, region: Region, outer: Writer, tile: int) -> None:
        self._region, self._outer, self._tile = region, outer, tile
        self.write, self.rows = outer.of_body(), Rows(outer, region.root, region.rows, tile)
        self.masks: dict[Node, Node] = {}
        self.entries: dict[Node, Node] = {}
        self.wholes: dict[Node, Node] = {}
        """`masks`, `entries` and `wholes` map a node of the outer graph to the body's input."""
        self.totals: dict[Node, Node] = {}
        """For each member that sums over rows, the input that it accumulates into."""
        self.pieces: dict[Node, Node] = {}
        """For each other member, its tile."""
        self._made: dict[tuple[Any, ...], Node] = {}

    def add(self, node: Node) -> None:
        """Adds one member of the region. Members must be added in graph order."""
        region, write = self._region, self.write
        write.like(node)
        if node in region.frames:
            self.pieces[node] = self._piece(node)
            return
        wide = region.ends[node]
        frame, piece = region.frames[wide], self.pieces[wide]
        if kind_of(node) != "product":
            dims = [0, 1] if frame.axis in ops.dims(node) else [0]
            piece = self._masked(piece, frame.cuts)
            term = write(aten.sum.dim_IntList, piece, dims, True, dtype=summed_in(node))
            write(aten.add_.Tensor, self._total(node, shape(term)), term)
        elif wide is node.args[-2] and frame.axis == -1:
            bias = map(self._whole, node.all_input_nodes[: len(node.args) - 2])
            self.pieces[node] = self._product(*bias, piece, self._weight(node.args[-1]))
        else:
            self._add_product(node, self._masked(piece, frame.cuts), frame.cuts)

    def _add_product(self, node: Node, piece: Node, cuts: Cuts) -> None:
        """Accumulates a weight's gradient in place. A 16-bit one uses float32, as a matmul does."""
        write, is_left = self.write, self._region.ends[node] is node.args[0]
        factor: Any = node.args[is_left]
        if factor in self.pieces:
            other = self.pieces[factor]
        else:
            matrix = self._unbatched(factor)
            other = self._entry(matrix if is_left else _transposed(self._outer, matrix), cuts)
        left, right = (piece, other) if is_left else (other, piece)
        left, total = _transposed(write, left), self._total(node, shape(node)[-2:])
        is_widened = summed_in(node) != _nodes.value(node).dtype
        write(ADD_PRODUCT if is_widened else aten.addmm_.default, total, left, right)

    def _total(self, node: Node, sides: Sequence[Any]) -> Node:
        self.totals[node] = self.write.given(_empty(node, sides, summed_in(node)))
        return self.totals[node]

    def _piece(self, node: Node) -> Node:
        write, frame, kind = self.write, self._region.frames[node], kind_of(node)
        first: Any = node.args[0]
        if kind == "product":
            return self._projection(node, frame)
        if kind in ("slice", "unslice"):
            return self._slice(node, frame)
        if kind in ("reshape", "permute"):
            if self._region.reads_tile(node, first):
                return self.pieces[first]
            if kind == "reshape" and frame.axis in (-1, None):
                return self._rows_of(first, self._sides(node)[1], frame.cuts)
            return self._rows_of_transposed(node, frame)
        if kind == "join":
            return write(aten.cat.default, [self.pieces[part] for part in first], 1)
        if kind == "ranks":
            settings: Any = node.args[1:]
            return write_gather(write, self.pieces[first], *settings)
        if ops.short_name(node) == "expand":
            return write(aten.expand.default, self._operand(node, first), self._sides(node))
        args, kwargs = map_arg((node.args, node.kwargs), lambda x: self._operand(node, x))
        if kind == "map":
            return write(node.target, *args, **kwargs)
        given = _torch.named_arguments(node.target, args, kwargs)
        given["dim"] = 1 if isinstance(given.get("dim"), int) else [1]
        given |= {"keepdim": True} if kind == "reduce" else {}
        positional, named = _torch.as_call(node.target, given)
        return write(node.target, *positional, **named)

    def _rows_of_transposed(self, node: Node, frame: Frame) -> Node:
        source: Any = node.args[0]
        if kind_of(node) != "permute" or len(shape(node)) != 2 or frame.axis != -2:
            raise UnsuitableError("rearranges a value from outside the region", node)
        return self._entry(source, frame.cuts)

    def _projection(self, node: Node, frame: Frame) -> Node:
        *bias, left, weight = (arg for arg in node.args if isinstance(arg, Node))
        rows = self.pieces.get(left) or self._rows_of(left, shape(left)[-1], frame.cuts)
        biases = (self._operand(node, each) for each in bias)
        return self._product(*biases, rows, self._weight(weight))

    def _product(self, *operands: Node) -> Node:
        return self.write(aten.mm.default if len(operands) == 2 else aten.addmm.default, *operands)

    def _slice(self, node: Node, frame: Frame) -> Node:
        is_slice, write = kind_of(node) == "slice", self.write
        source = node.all_input_nodes[0] if is_slice else ops.part_of(node)
        piece, cuts = self.pieces[source], self._region.frames[source].cuts
        if ops.dims(node) != {frame.axis}:
            return piece if is_slice or cuts == frame.cuts else self._masked(piece, cuts)
        given = map_arg(_torch.arguments(node), _nodes.value)
        span = 1, given["start"], given["end"]
        if is_slice:
            return write(aten.slice.Tensor, piece, *span)
        zeros = write.full(self._sides(node), 0, node)
        return write(aten.slice_scatter.default, zeros, piece, *span)

    def _operand(self, user: Node, operand: Node) -> Any:
        value = _nodes.value(operand)
        if self._region.reads_tile(user, operand):
            return self.pieces[operand]
        if isinstance(value, int | torch.SymInt):
            return value
        if not isinstance(value, torch.Tensor):
            raise UnsuitableError("reads a number that is known only when the step runs", user)
        (sides, frame), own = self._region.layout(user), shape(operand)
        is_row = is_wide(own, frame.axis)
        if ops.is_constant(operand) and (is_row or not own):
            sides = self._sides(operand, frame) if own else []
            return self.write.full(sides, ops.fill(operand), operand)
        if is_row:
            return self._rows_of(operand, own[-1], frame.cuts)
        is_column = frame.axis and len(own) >= -frame.axis and not ops.is_one(own[frame.axis])
        if is_column or ops.is_one(math.prod(own)):
            return self._whole(self._matrix(operand, own, math.prod(own)) if own else operand)
        return self._entry(self._matrix(operand, ops.rows_of(sides, frame.axis), 1), frame.cuts)

    def _masked(self, piece: Node, cuts: Cuts) -> Node:
        """Returns `piece` with zeros in the rows that are padding or were sliced off."""
        if self.rows.is_even and not cuts:
            return piece
        if (cuts,) not in self._made:
            are_real = self.rows.are_real(cuts)
            self._made[cuts,] = self.masks[are_real] = self._tile_of(are_real)
        return self.write(aten.where.self, self._made[cuts,], piece, self.write.full([], 0, piece))

    def _rows_of(self, node: Node, width: Any, cuts: Cuts) -> Node:
        return self._entry(self._matrix(node, shape(node), width), cuts)

    def _entry(self, matrix: Node, cuts: Cuts) -> Node:
        if (matrix, cuts) not in self._made:
            spread = self.rows.spread(matrix, cuts)
            self._made[matrix, cuts] = self.entries[spread] = self._tile_of(spread)
        return self._made[matrix, cuts]

    def _tile_of(self, matrix: Node) -> Node:
        sides = self._tile, shape(matrix)[1]
        return self.write.given(_empty(matrix, sides, _nodes.value(matrix).dtype))

    def _whole(self, node: Node) -> Node:
        if node not in self.wholes:
            self.wholes[node] = self.write.given_like(node)
        return self.wholes[node]

    def _weight(self, operand: Any) -> Node:
        return self._whole(self._unbatched(operand))

    def _unbatched(self, operand: Node) -> Node:
        return self._outer(aten.select.int, operand, 0, 0) if len(shape(operand)) == 3 else operand

    def _sides(self, node: Node, frame: Frame | None = None) -> list[Any]:
        axis = (frame or self._region.frames[node]).axis
        return [self._tile, 1 if axis is None else shape(node)[axis]]

    def _matrix(self, node: Node, broadcast: Sequence[Any], width: Any) -> Node:
        key = node, *map(_torch.expression, (*broadcast, width))
        if key not in self._made:
            whole, count = node, math.prod(broadcast)
            if not _torch.surely(count == math.prod(shape(node))):
                whole = self._outer(aten.expand.default, node, list(broadcast))
            self._made[key] = self._outer.reshape(whole, [count // width, width])
        return self._made[key]


def summed_in(node: Node) -> torch.dtype:
    value = _nodes.value(node)
    is_short = value.is_floating_point() and value.element_size() < torch.float32.itemsize
    dtype: torch.dtype = torch.float32 if is_short else value.dtype
    return dtype


def _transposed(write: Writer, matrix: Node) -> Node:
    return write(aten.permute.default, matrix, [1, 0])


def _empty(like: Node, sides: Sequence[Any], dtype: torch.dtype) -> Any:
    value = _nodes.value(like)
    with _torch.faking(value.fake_mode):
        return value.new_empty(sides, dtype=dtype)
