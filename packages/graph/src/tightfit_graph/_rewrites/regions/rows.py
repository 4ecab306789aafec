"""Lines up tensors from which a slice has dropped rows with all the rows of their region.

A dropped row is computed with its neighbour's operands, as is the padding of a short last tile.
Both kinds are masked before anything adds rows up.
"""

from functools import cache
from typing import Any

import torch
from torch.fx import Node

from tightfit_graph import _torch
from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._rewrites.regions.row_ops import Cut
from tightfit_graph._rewrites.writer import Writer, aten

Cuts = tuple[Cut, ...]


class Rows:
    def __init__(self, write: Writer, root: Node, count: Any, tile: int) -> None:
        self._write, self._device, self._count = write, _nodes.value(root).device, count
        self.is_even = isinstance(count, int) and count % tile == 0
        self._places = cache(self._find_places)

    def spread(self, matrix: Node, cuts: Cuts) -> Node:
        """Expands a matrix from the rows that `cuts` leave to all the rows of the region."""
        return self._write(aten.index.Tensor, matrix, [self._places(cuts)[0]]) if cuts else matrix

    def are_real(self, cuts: Cuts) -> Node:
        """Returns a boolean column that is True for the rows that `cuts` leave."""
        return self._write(aten.unsqueeze.default, self._places(cuts)[1], 1)

    def cut(self, whole: Node, cuts: Cuts) -> Node:
        """The inverse of `spread`."""
        write, count = self._write, self._count
        if not cuts:
            return whole
        for cut in cuts:
            count = count // cut.side * cut.kept
        place = self._range(count)
        for cut in reversed(cuts):
            outer, middle, inner = self._digits(place, cut.kept, cut.block)
            middle = write(aten.add.Tensor, middle, cut.start)
            place = self._number(outer, middle, inner, cut.side, cut.block)
        return write(aten.index.Tensor, whole, [place])

    def _find_places(self, cuts: Cuts) -> tuple[Node, Node]:
        """Returns each row's index after `cuts`, and whether the row survives them."""
        write = self._write
        if not cuts:
            place = self._range(self._count)
            return place, write(aten.ge.Scalar, place, 0)
        (place, is_real), cut = self._places(cuts[:-1]), cuts[-1]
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

    def _range(self, count: Any) -> Node:
        kind = {"dtype": torch.int64, "device": self._device, "requires_grad": False}
        return self._write(_torch.iota, count, start=0, step=1, **kind)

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
