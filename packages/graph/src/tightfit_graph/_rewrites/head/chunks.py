"""Writes a head once for each chunk of its rows. In a chunk every value is a matrix of rows."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node, map_arg

from tightfit_graph import _torch
from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._rewrites import row_ops as ops
from tightfit_graph._rewrites.head.find import Head, is_wide
from tightfit_graph._rewrites.row_ops import Frame, kind_of, shape
from tightfit_graph._rewrites.rows import Rows
from tightfit_graph._rewrites.writer import UnsuitableError, Writer, aten, settle


def write_chunks(head: Head, chunks: int, forward: set[Node]) -> None:
    """Replaces the head in its graph. Members in `forward` run in one pass, the rest in another."""
    graph, members, exits = head.root.graph, head.members, set(head.exits)
    readers = {node: head.outside_users(node) for node in exits}
    write = Writer(graph)
    chunker = _Chunker(head, write, Rows(write, head.root, chunks))
    groups, results = [], {}
    for side in ("forward", "backward"):
        nodes = [node for node in members if (node in forward) == (side == "forward")]
        tag: dict[str, Any] = {"partitioner_tag": f"is_{side}"}
        write.added = []
        for chunk in range(chunks):
            for node in nodes:
                write.like(node, None, **tag | {_nodes.CHUNK: chunk})
                chunker.run(node, chunk)
        for node in (node for node in nodes if node in exits):
            write.like(node, None, **tag | {_nodes.CHUNK: chunks - 1})
            results[node] = chunker.result(node, chunks)
        groups.append(write.added)
    added = {node for group in groups for node in group}
    for node in members:
        for user in list(node.users):
            if user in readers.get(node, ()) or (user in added and node in results):
                user.replace_input_with(node, results[node])
            elif _nodes.is_size_query(user):
                size = write.size(_nodes.value(user))
                user.replace_all_uses_with(size)  # type: ignore[arg-type]
                graph.erase_node(user)
    for node in reversed(members):
        if node.users:
            raise UnsuitableError("is read outside the head as well", node)
        graph.erase_node(node)
    settle(graph, groups)


class _Chunker:
    def __init__(self, head: Head, write: Writer, rows: Rows) -> None:
        self._head, self._write, self._rows = head, write, rows
        self._pieces: dict[tuple[Node, int], Node] = {}
        self._totals: dict[Node, Node] = {}
        self._factors: defaultdict[Node, list[tuple[Node, Node]]] = defaultdict(list)
        self._matrices: dict[tuple[Any, ...], Node] = {}

    def run(self, node: Node, chunk: int) -> None:
        if node in self._head.frames:
            self._pieces[node, chunk] = self._piece(node, chunk)
            return
        write, wide = self._write, self._head.ends[node]
        frame, piece = self._head.frames[wide], self._pieces[wide, chunk]
        if kind_of(node) == "product" and wide is node.args[0] and frame.axis == -1:
            self._pieces[node, chunk] = write(aten.mm.default, piece, self._weight(node.args[1]))
            return
        piece = self._rows.masked(piece, frame.cuts, chunk)
        if kind_of(node) == "product":
            self._add_product(node, piece, frame, chunk)
            return
        dims = [0, 1] if frame.axis in ops.dims(node) else [0]
        total = write(aten.sum.dim_IntList, piece, dims, dtype=_summed_in(node))
        earlier = self._totals.get(node)
        self._totals[node] = write(aten.add.Tensor, earlier, total) if earlier else total

    def result(self, node: Node, chunks: int) -> Node:
        """What stands for a member outside the head."""
        if node in self._factors:
            sides = zip(*self._factors[node], strict=True)
            left, right = (self._write(aten.cat.default, list(side)) for side in sides)
            whole = self._write(aten.mm.default, self._transposed(left), right)
        elif node in self._totals:
            whole = self._write.cast(self._totals[node], _nodes.value(node).dtype)
        else:
            cuts = self._head.frames[self._head.ends.get(node, node)].cuts
            whole = self._rows.join([self._pieces[node, chunk] for chunk in range(chunks)], cuts)
        return self._write.reshape(whole, shape(node))

    def _add_product(self, node: Node, piece: Node, frame: Frame, chunk: int) -> None:
        """A weight's gradient. It grows in place, and a 16-bit one in 32 bits, as one product's."""
        write, is_left = self._write, self._head.ends[node] is node.args[0]
        narrow = self._weight(node.args[is_left])
        narrow = narrow if is_left else self._transposed(narrow)
        narrow = self._rows.take(narrow, frame.cuts, chunk)
        left, right = (piece, narrow) if is_left else (narrow, piece)
        if _is_made_at_once(node, self._head):
            self._factors[node].append((left, right))
            return
        left, total, dtype = self._transposed(left), self._totals.get(node), _summed_in(node)
        if total is None:
            total = write.cast(write(aten.mm.default, left, right), dtype)
        elif dtype == _nodes.value(node).dtype:
            total = write(aten.addmm_.default, total, left, right)
        else:
            total = write(aten.add_.Tensor, total, write(aten.mm.default, left, right))
        self._totals[node] = total

    def _piece(self, node: Node, chunk: int) -> Node:
        write, frame, kind = self._write, self._head.frames[node], kind_of(node)
        if kind == "product":
            return self._projection(node, frame, chunk)
        if kind in ("slice", "unslice"):
            return self._slice(node, frame, chunk)
        if kind in ("reshape", "permute") and self._head.reads_chunk(node, node.all_input_nodes[0]):
            return self._pieces[node.all_input_nodes[0], chunk]
        if kind in ("reshape", "permute"):
            raise UnsuitableError("rearranges a value from outside the head", node)
        if ops.short_name(node) == "expand":
            piece = self._operand(node, node.all_input_nodes[0], chunk)
            return write(aten.expand.default, piece, self._sides(node))
        args, kwargs = map_arg((node.args, node.kwargs), lambda x: self._operand(node, x, chunk))
        if kind == "map":
            return write(node.target, *args, **kwargs)
        given = _torch.named_arguments(node.target, args, kwargs)
        given["dim"] = 1 if isinstance(given.get("dim"), int) else [1]
        given |= {"keepdim": True} if kind == "reduce" else {}
        positional, named = _torch.as_call(node.target, given)
        return write(node.target, *positional, **named)

    def _projection(self, node: Node, frame: Frame, chunk: int) -> Node:
        narrow: Any = node.args[-2]
        sides = shape(narrow)
        matrix = self._matrix(narrow, sides, [math.prod(sides[:-1]), sides[-1]])
        operands = self._rows.take(matrix, frame.cuts, chunk), self._weight(node.args[-1])
        if len(node.args) == 2:
            return self._write(aten.mm.default, *operands)
        bias = self._operand(node, node.all_input_nodes[0], chunk)
        return self._write(aten.addmm.default, bias, *operands)

    def _slice(self, node: Node, frame: Frame, chunk: int) -> Node:
        is_slice, write = kind_of(node) == "slice", self._write
        source = node.all_input_nodes[0] if is_slice else ops.part_of(node)
        piece, cuts = self._pieces[source, chunk], self._head.frames[source].cuts
        if ops.dims(node) != {frame.axis}:
            return (
                piece if is_slice or cuts == frame.cuts else self._rows.masked(piece, cuts, chunk)
            )
        given = _torch.arguments(node)
        span = 1, given["start"], given["end"]
        if is_slice:
            return write(aten.slice.Tensor, piece, *span)
        zeros = write.full(self._sides(node), 0, node)
        return write(aten.slice_scatter.default, zeros, piece, *span)

    def _operand(self, user: Node, operand: Node, chunk: int) -> Node:
        value = _nodes.value(operand)
        if self._head.reads_chunk(user, operand):
            return self._pieces[operand, chunk]
        if not isinstance(value, torch.Tensor) or value.dim() == 0:
            return operand
        (sides, frame), own = self._head.layout(user), shape(operand)
        if is_wide(own, frame.axis):
            return self._write.full(self._sides(operand, frame), ops.fill(operand), operand)
        is_column = frame.axis and len(own) >= -frame.axis and not ops.is_one(own[frame.axis])
        if is_column or ops.is_one(math.prod(own)):
            return self._matrix(operand, own, [1, math.prod(own)])
        rows = ops.rows_of(sides, frame.axis)
        matrix = self._matrix(operand, rows, [math.prod(rows), 1])
        return self._rows.take(matrix, frame.cuts, chunk)

    def _sides(self, node: Node, frame: Frame | None = None) -> list[Any]:
        axis = (frame or self._head.frames[node]).axis
        return [self._rows.size, 1 if axis is None else shape(node)[axis]]

    def _matrix(self, node: Node, broadcast: Sequence[Any], sides: Sequence[Any]) -> Node:
        key = node, *map(_torch.expression, (*broadcast, *sides))
        if key not in self._matrices:
            whole = node
            if not _torch.surely(math.prod(broadcast) == math.prod(shape(node))):
                whole = self._write(aten.expand.default, node, list(broadcast))
            self._matrices[key] = self._write.reshape(whole, sides)
        return self._matrices[key]

    def _weight(self, operand: Any) -> Node:
        is_batched = len(shape(operand)) == 3
        return self._write(aten.select.int, operand, 0, 0) if is_batched else operand

    def _transposed(self, matrix: Node) -> Node:
        return self._write(aten.permute.default, matrix, [1, 0])


def _is_made_at_once(gradient: Node, head: Head) -> bool:
    """Whether a 16-bit weight's gradient takes less as one product, of all the chunks joined.

    Joining holds each wide row twice. A sum in 32 bits, with its next term, holds three weights.
    """
    *rows, narrow = map(_torch.traced_size, shape(head.root.args[-2]))
    return _summed_in(gradient) != _nodes.value(gradient).dtype and 2 * math.prod(rows) < 3 * narrow


def _summed_in(node: Node) -> torch.dtype:
    value = _nodes.value(node)
    is_short = value.is_floating_point() and value.element_size() < 4
    dtype: torch.dtype = torch.float32 if is_short else value.dtype
    return dtype
