"""Replaces a grid region by two loops. The backward one recomputes what it needs of the forward."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import Graph, GraphModule, Node

from tightfit_graph import _torch
from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._fx import work as _work
from tightfit_graph._fx.programs import Program
from tightfit_graph._rewrites.grids.axes import EXPERTS, Labels, added_rows
from tightfit_graph._rewrites.grids.body import Body
from tightfit_graph._rewrites.grids.flash import as_flash, flash_bytes
from tightfit_graph._rewrites.grids.grid import Grid
from tightfit_graph._rewrites.regions.body import summed_in
from tightfit_graph._rewrites.regions.loop import Looper, body_costs
from tightfit_graph._rewrites.regions.row_ops import shape, traced
from tightfit_graph._rewrites.regions.wide import needed_by_forward
from tightfit_graph._rewrites.writer import UnsuitableError, Writer, aten, move_before
from tightfit_graph._runs.grid import KEYS, ROWS


@dataclass(frozen=True)
class Tiles:
    """How a region is cut. `run_grid` has the meaning of each field."""

    step: int
    tile: int
    guide: str | None = None
    table: Node | None = None
    """The tensor of spans or ends."""
    masking: list[tuple[Node, Node]] | None = None
    """For attention whose mask, if any, is read at run time: the ops that apply the mask."""
    is_causal: bool = False
    """True if the mask compares positions, and so is expected to hide about half of the keys."""


@dataclass(frozen=True)
class Request:
    """A graph in which to tile grid regions, and how."""

    graph: Graph
    outputs: int
    """The number of the forward's results."""
    looper: Looper
    is_fine: bool
    may_wait: bool
    """False if the host must not read a value from a card, as in a CUDA graph."""
    on_refusal: Callable[[str], None]


def replace(grid: Grid, tiles: Tiles, request: Request) -> None:
    """Computes the exits that forward needs by one loop, and the others by a second.

    If this raises, the graph computes what it did before.
    """
    forward, looper = needed_by_forward(request.graph, request.outputs), request.looper
    exits, writers, made = grid.exits(), list[Writer](), dict[Node, Node]()
    try:
        for side in ("forward", "backward"):
            if own := [node for node in exits if (node in forward) == (side == "forward")]:
                writers.append(outer := Writer(grid.root.graph))
                outer.like(grid.root, partitioner_tag=f"is_{side}")
                made |= _Loop(grid, tiles, outer, looper).call(own)
                later = own if side == "backward" else exits
                move_before(min(min(exits[node]) for node in own), outer.added, later)
    except UnsuitableError:
        for outer in reversed(writers):
            outer.undo()
        raise
    for node, new in made.items():
        node.replace_all_uses_with(new, lambda user: not _nodes.is_size_query(user))
    if writers:
        writers[0].erase_unread(grid.members)


class _Loop:
    def __init__(self, grid: Grid, tiles: Tiles, outer: Writer, looper: Looper) -> None:
        self._grid, self._tiles, self._outer, self._looper = grid, tiles, outer, looper
        self._body = Body(grid, outer, tiles.step, tiles.tile)
        self._tensors = [tiles.table] if tiles.table else []

    def call(self, exits: list[Node]) -> dict[Node, Node]:
        """Adds the loop, and returns the node that stands for each exit."""
        axes, body, tiles = self._grid.axes, self._body, self._tiles
        module = body.module([self._piece(node) for node in exits])
        writes = [self._write(node) for node in exits]
        tensors = [*self._tensors, *(node for node, _ in body.entries)]
        if written := [node for node in tensors if self._looper.is_changing(node)]:
            raise UnsuitableError("is written in place", written[0])
        cards = {_nodes.value(x).device for x in (*tensors, *exits) if not _nodes.value(x).is_cpu}
        if moved := [x for x in exits if cards - {_nodes.value(x).device}]:
            raise UnsuitableError("is on another device than its operands", moved[0])
        reads = [_layout(node, labels) for node, labels in body.entries]
        settings = {"outer": axes.outer, "step": tiles.step, "tile": tiles.tile}
        settings |= {"guide": tiles.guide, "reads": reads, "writes": writes}
        masking = tiles.masking
        settings["flash"] = None if masking is None else as_flash(self._grid, body, module, masking)
        sizes = [side for node in exits for side in shape(node)]
        sizes += [axes.sizes.get(axis, 0) for axis in (*axes.outer, ROWS, KEYS)]
        sizes += [most for _, most in body.symbols[1 + (KEYS in axes.sizes) :]]
        wholes = self._outer.program(self._program(module, settings), tensors, sizes)
        return {
            node: self._outer.cast(whole, _nodes.value(node).dtype)
            for node, whole in zip(exits, wholes, strict=True)
        }

    def _scattered(self, node: Node) -> Node | None:
        """Returns the rows that an exit adds into a table of tokens, too large for each tile."""
        is_plain = EXPERTS in self._grid.axes.sizes and node.target is aten.index_put.default
        rows, indices = added_rows(node), _torch.arguments(node).get("indices", ())
        if not (is_plain and rows and len(indices) == 1 and len(shape(indices[0])) == 1):
            return None
        return rows if list(map(traced, shape(rows)[1:])) == shape(node)[1:] else None

    def _piece(self, node: Node) -> tuple[Node, Labels]:
        piece = self._scattered(node) or node
        return piece, self._grid.members[node][piece]

    def _write(self, node: Node) -> dict[str, Any]:
        """Describes a result. A sum over tiles is made in float32, whole or a block at a time."""
        value, labels = _nodes.value(node), self._grid.labels(node)
        layout, missing = _layout(node, labels), self._grid.missing_axes(labels)
        if not _torch.surely_contiguous(value, layout["order"]):
            raise UnsuitableError("gives a result that is not dense", node)
        index = None
        if self._scattered(node):
            index, (targets,) = len(self._tensors), _torch.arguments(node)["indices"]
            self._tensors.append(self._outer(aten.remainder.Scalar, targets, shape(node)[0]))
        is_staged = missing == {ROWS} and summed_in(node) != value.dtype
        is_whole = is_staged or not missing or (missing == {EXPERTS} and ROWS in labels)
        dtype = value.dtype if is_whole else summed_in(node)
        return layout | {"dtype": dtype, "is_staged": is_staged, "index": index}

    def _program(self, body: GraphModule, settings: Mapping[str, Any]) -> Program:
        """Describes the loop. Its FLOPs are counted as if no key were skipped."""
        sizes, tile = self._grid.axes.sizes, self._tiles.tile
        most = {_symbol(node): _torch.expression(size) for node, size in self._body.symbols}
        rows = _symbol(self._body.symbols[0][0])

        def at(cost: Any, count: int = tile) -> Any:
            return _work.with_sizes(cost, most | {rows: count})

        def visits(size: Any) -> tuple[Any, Any]:
            """Returns how often the body runs, and on how many rows in all."""
            blocks, count = sympy.prod(size(sizes[x]) for x in settings["outer"]), size(sizes[ROWS])
            if EXPERTS in sizes:
                return blocks + count // tile, count
            blocks //= settings["step"]
            return blocks * ((count + tile - 1) // tile), blocks * count

        runs, all_rows = visits(_torch.expression)

        def total(cost: Any) -> Any:
            return runs * at(cost, 0) + all_rows * (at(cost) - at(cost, 0)) // tile

        costs = body_costs(body, self._looper.fusion)
        tiles = -(-traced(sizes[ROWS]) // tile)
        seen = tiles + 1 if self._tiles.is_causal else 2 * tiles  # in halves of a tile
        copies = sum(map(self._copied, self._body.entries))
        pieces = [_nodes.value(node) for node in _nodes.results(body.graph)]
        widened = [
            _work.rounded(_work.elements(piece, torch.float32.itemsize), piece.device)
            * int(write["is_staged"] or write["dtype"] != piece.dtype)
            for piece, write in zip(pieces, settings["writes"], strict=True)
        ]
        staged = [
            x for x, write in zip(widened, settings["writes"], strict=True) if write["is_staged"]
        ]
        workspace = at(sum(staged) + _work.largest(copies, *widened))
        if flash := settings["flash"]:
            query, _ = [*self._body.entries][flash["operands"]["query"][0]]
            for_flash = flash_bytes(self._grid, settings["step"], traced(shape(query)[-1]))
            workspace = _work.largest(workspace, for_flash)
        return Program(
            name="grid",
            body=body,
            settings=settings,
            tiles=max(int(visits(traced)[0]), 2),
            flops=total(costs.flops),
            scalar_ops=total(costs.scalar_ops) * seen // (2 * tiles),
            traffic=total(costs.traffic + 2 * copies + 2 * sum(staged)) * seen // (2 * tiles),
            launches=runs * (costs.launches + len(self._body.entries) + len(pieces)),
            workspace=workspace,
            body_sizes=most,
        )

    def _copied(self, entry: tuple[Node, Labels]) -> Any:
        """Returns the bytes that it takes to make an entry's tile dense."""
        (node, labels), tile = entry, _nodes.value(self._body.entries[entry])
        order = _torch.outermost_first(value := _nodes.value(node))
        inner = [dim for dim in order if not _torch.surely(tile.size(dim) == 1)]
        after = order[order.index(inner[0]) + 1 :] if inner else []
        is_dense = _torch.surely_contiguous(value, order) and not any(labels[dim] for dim in after)
        return 0 if is_dense else _work.copy_bytes(tile)


def _layout(node: Node, labels: Labels) -> dict[str, Any]:
    return {"labels": labels, "order": _torch.outermost_first(_nodes.value(node))}


def _symbol(size: Node) -> str:
    return str(_torch.expression(_nodes.value(size)))
