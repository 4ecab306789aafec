"""Builds the body of a grid loop: the region's own ops, on one tile.

Tiles differ in their rows and keys. So a body has symbolic sizes of its own, and is compiled once.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from tightfit_graph import _torch
from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._rewrites.grids.axes import FILLS, Labels, Tiling, is_grouped, number
from tightfit_graph._rewrites.grids.grid import Grid
from tightfit_graph._rewrites.regions.row_ops import kind_of, shape, short_name, traced
from tightfit_graph._rewrites.writer import UnsuitableError, Writer, aten, same_shape
from tightfit_graph._runs.grid import KEYS, ROWS, WIDER

_LONG_SUM = 4097
"""Inductor's CPU code for a sum serves any length only if it was made for one this long."""


class Body:
    def __init__(self, grid: Grid, outer: Writer, step: int, tile: int) -> None:
        self._grid, self._step = grid, step
        self._mode = _torch.new_symbolic_mode()
        self.write = outer.apart(self._mode)
        self.entries: dict[tuple[Node, Labels], Node] = {}
        """The body's input for each tile that it reads."""
        self.symbols: list[tuple[Node, Any]] = []
        """Each of the body's sizes with its largest value: the rows, any keys, and then others."""
        self.computed: set[Node] = set()
        """The nodes of the enclosing graph that the body computes."""
        self.pieces: dict[tuple[Node, Labels], Node] = {}
        self._others: dict[Any, Any] = {}
        self._rows = self._symbol(tile)
        self._keys: Any = self._symbol(grid.axes.sizes[KEYS]) if KEYS in grid.axes.sizes else None

    def module(self, results: Sequence[tuple[Node, Labels]]) -> GraphModule:
        """Returns the body that computes these tiles. It takes the entries, and then the sizes."""
        needed, pending = {}, list(results)
        for node, labels in pending:
            if (node, labels) not in needed:
                tiling = self._grid.members.get(node) if (node, labels) in results else None
                tiling = needed[node, labels] = tiling or self._grid.tiling(node, labels)
                pending += (each for each in (tiling or {}).items() if each[0] is not node)
        for node, labels in sorted(needed):  # The traced order frees each value early.
            self.write.like(node)
            tiling = needed[node, labels]
            piece = self._computed(node, tiling) if tiling else self._entry(node, labels)
            self.pieces[node, labels] = piece
            self.computed |= {node} if tiling else set()
        graph = self.write.graph
        graph.output_node().args = (tuple(self.pieces[each] for each in results),)
        _nodes.move_to_front(graph, [*self.entries.values(), *(node for node, _ in self.symbols)])
        for node in graph.nodes:  # A body saves nothing, so only its loop is in a checkpoint.
            node.meta.pop("recompute", None)
        return GraphModule({}, graph)

    def _entry(self, node: Node, labels: Labels) -> Node:
        value = _nodes.value(node)
        if value.layout != torch.strided:
            raise UnsuitableError("is not dense", node)
        sides, order = self._sides(node, labels), _torch.outermost_first(value)
        with _torch.faking(self._mode):
            tile = torch.empty_permuted(sides, order, dtype=value.dtype, device=value.device)
        self.entries[node, labels] = self.write.given(tile)
        return self.entries[node, labels]

    def _computed(self, node: Node, tiling: Tiling) -> Node:
        write, name, sides = self.write, short_name(node), self._sides(node, tiling[node])

        def piece(operand: Any) -> Any:
            return self.pieces[operand, tiling[operand]] if operand in tiling else number(operand)

        if name in FILLS:
            return write.full(sides, node.args[name != "scalar_tensor"], node)
        if is_grouped(node):
            return self._product(piece(node.args[0]), piece(node.args[1]), sides)
        if kind_of(node) == "reshape":
            return self._view(piece(node.args[0]), sides)
        if name == "expand":
            return write(aten.expand.default, piece(node.args[0]), sides)
        given = _torch.named_arguments(node.target, *map_arg((node.args, node.kwargs), piece))
        if name == "slice_backward":
            given["input_sizes"] = sides
        if "start" in given:
            rank = len(sides)
            is_keys = any(each[given["dim"] % rank] in (KEYS, WIDER) for each in tiling.values())
            given |= {end: self._bound(given[end], is_keys) for end in ("start", "end")}
        args, kwargs = _torch.as_call(node.target, given)
        return write(node.target, *args, **kwargs)

    def _product(self, left: Node, right: Node, sides: list[Any]) -> Node:
        """Returns a grouped matmul of one expert, which is a plain one."""
        made = self.write(aten.mm.default, left, self._view(right, shape(right)[-2:]))
        return self._view(made, sides)

    def _view(self, piece: Node, sides: list[Any]) -> Node:
        """Reshapes a tile, which only ever adds or removes dimensions of size 1."""
        is_same = same_shape(shape(piece), sides)
        return piece if is_same else self.write(aten.view.default, piece, sides)

    def _bound(self, bound: Any, is_keys: bool) -> Any:
        """Returns a slice's bound within a tile."""
        if bound is None or (isinstance(bound, int) and not 0 < bound < 2**62):
            return bound
        more = self._grid.axes.beyond_keys(bound) if is_keys else None
        return self._side(bound, "") if more is None else self._keys + more

    def _sides(self, node: Node, labels: Labels) -> list[Any]:
        return [self._side(*each) for each in zip(shape(node), labels, strict=True)]

    def _side(self, side: Any, label: str) -> Any:
        axes = self._grid.axes
        if label in (KEYS, WIDER):
            return self._keys + axes.beyond_keys(side)
        if label:
            return self._rows if label == ROWS else self._step if label[-1] == axes.outer[-1] else 1
        if not _torch.symbols_in([side]) or _torch.expression(side).is_number:
            return traced(side)
        if (key := _torch.expression(side)) not in self._others:
            self._others[key] = self._symbol(side)
        return self._others[key]

    def _symbol(self, most: Any) -> Any:
        if traced(most) < 2:
            raise UnsuitableError("the data decides one of its sizes")
        may_grow = bool(_torch.symbols_in([most])) and _nodes.value(self._grid.root).is_cpu
        size = _torch.new_size(self._mode, max(traced(most), _LONG_SUM * may_grow))
        self.symbols.append((self.write.given(size), most))
        return size
