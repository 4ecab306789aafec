"""Divides a head's rows into equal chunks, and moves narrow tensors into and out of them.

Where the count does not divide, the last row is repeated. A row that a slice drops is computed with
its neighbour's operands. Both kinds are masked before anything adds rows up.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch.fx import Node

from tightfit_graph import _torch
from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._rewrites.row_ops import Cut, shape
from tightfit_graph._rewrites.writer import Writer, aten

Cuts = tuple[Cut, ...]


class Rows:
    def __init__(self, write: Writer, root: Node, chunks: int) -> None:
        self._write, self._device = write, _nodes.value(root).device
        self._count = math.prod(shape(root)[:-1])
        self._is_even = isinstance(self._count, int) and self._count % chunks == 0
        self.size = (self._count + chunks - 1) // chunks
        """The rows of one chunk."""
        self._places = cache(self._find_places)

    def take(self, matrix: Node, cuts: Cuts, chunk: int) -> Node:
        """A chunk of a matrix that has one row for each of the head's rows that `cuts` leave."""
        if self._is_even and not cuts:
            first = chunk * self.size
            return self._write(aten.slice.Tensor, matrix, 0, first, first + self.size)
        return self._write(aten.index.Tensor, matrix, [self._places(cuts, chunk)[0]])

    def masked(self, piece: Node, cuts: Cuts, chunk: int) -> Node:
        """With zeros in the rows that are repeated or dropped."""
        if self._is_even and not cuts:
            return piece
        write = self._write
        is_real = write(aten.unsqueeze.default, self._places(cuts, chunk)[1], 1)
        return write(aten.where.self, is_real, piece, write.full([], 0, piece))

    def join(self, pieces: Sequence[Node], cuts: Cuts) -> Node:
        """The inverse of `take`."""
        write, count = self._write, self._count
        whole = write(aten.cat.default, list(pieces))
        if self._is_even and not cuts:
            return whole
        for cut in cuts:
            count = count // cut.side * cut.kept
        place = self._range(count, 0)
        for cut in reversed(cuts):
            outer, middle, inner = self._digits(place, cut.kept, cut.block)
            middle = write(aten.add.Tensor, middle, cut.start)
            place = self._number(outer, middle, inner, cut.side, cut.block)
        return write(aten.index.Tensor, whole, [place])

    def _find_places(self, cuts: Cuts, chunk: int) -> tuple[Node, Node]:
        """For each row of the chunk: its number once `cuts` are made, and whether it has one."""
        write = self._write
        if not cuts:
            wanted = self._range(self.size, chunk * self.size)
            return self._within(wanted, self._count)
        (place, is_real), cut = self._places(cuts[:-1], chunk), cuts[-1]
        outer, middle, inner = self._digits(place, cut.side, cut.block)
        middle, is_kept = self._within(write(aten.sub.Tensor, middle, cut.start), cut.kept)
        place = self._number(outer, middle, inner, cut.kept, cut.block)
        return place, write(aten.logical_and.default, is_real, is_kept)

    def _within(self, wanted: Node, count: Any) -> tuple[Node, Node]:
        write = self._write
        most = write.full([], count - 1, wanted)
        nearest = write(aten.maximum.default, wanted, write.full([], 0, wanted))
        nearest = write(aten.minimum.default, nearest, most)
        return nearest, write(aten.eq.Tensor, nearest, wanted)

    def _range(self, count: Any, first: Any) -> Node:
        kind = {"dtype": torch.int64, "device": self._device, "requires_grad": False}
        numbers = self._write(_torch.iota, count, start=0, step=1, **kind)
        return self._write(aten.add.Tensor, numbers, first)

    def _digits(self, place: Node, side: Any, block: Any) -> tuple[Node, Node, Node]:
        write = self._write
        blocks = write(aten.div.Tensor_mode, place, block, rounding_mode="floor")
        outer = write(aten.div.Tensor_mode, blocks, side, rounding_mode="floor")
        middle = write(aten.remainder.Scalar, blocks, side)
        return outer, middle, write(aten.remainder.Scalar, place, block)

    def _number(self, outer: Node, middle: Node, inner: Node, side: Any, block: Any) -> Node:
        write = self._write
        blocks = write(aten.add.Tensor, write(aten.mul.Tensor, outer, side), middle)
        return write(aten.add.Tensor, write(aten.mul.Tensor, blocks, block), inner)
