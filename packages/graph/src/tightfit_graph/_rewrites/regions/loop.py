"""Replaces a tile region by loops over tiles of its rows.

The forward loop saves no intermediate value: the backward loop recomputes what it needs. A tile has
a fixed number of rows, so a symbolic length changes only the number of tiles.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.fx import GraphModule, Node

from tightfit_graph import _torch
from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._fx import work as _work
from tightfit_graph._fx.programs import Program
from tightfit_graph._rewrites.regions.body import Body, summed_in
from tightfit_graph._rewrites.regions.region import Region
from tightfit_graph._rewrites.regions.row_ops import kind_of, shape
from tightfit_graph._rewrites.writer import UnsuitableError, Writer, move_before

Fusion = Callable[[GraphModule], Mapping[str, str]]
"""A function that returns the nodes that a compiler would fuse."""

_LAUNCHES = 8
"""Slicing a tile, calling its body and storing its results cost about as much as this many ops."""


@dataclass(frozen=True)
class Looper:
    fusion: Fusion
    changing: Collection[Node]
    """The tensors that are mutated, which no loop may read."""

    def replace(self, region: Region, tile: int, forward: Collection[Node]) -> None:
        """Replaces the members in `forward` by one loop, and the others by a second.

        `tile` is the number of rows in a tile.
        """
        _keep_products_whole(region)
        for side in ("backward", "forward"):
            exits = [node for node in region.exits if (node in forward) == (side == "forward")]
            if exits:
                self.loop(region, exits, tile, side)

    def loop(self, region: Region, results: Sequence[Node], tile: int, side: str) -> None:
        """Adds one loop that computes `results`. If this raises, the graph is unchanged."""
        outer = Writer(region.root.graph)
        outer.like(region.root, partitioner_tag=f"is_{side}")
        readers = {node: region.outside_users(node) for node in results}
        try:
            body = Body(region, outer, tile)
            for node in sorted(_nodes.reachable(results, region.tiles_read_by)):
                body.add(node)
            made = self._call(region, results, body, outer, tile)
            move_before(min(min(each) for each in readers.values()), outer.added, results)
        except UnsuitableError:
            outer.undo()
            raise
        for node, users in readers.items():
            for user in users:
                user.replace_input_with(node, made[node])
        outer.erase_unread(region.members)

    def _call(
        self, region: Region, results: Sequence[Node], body: Body, outer: Writer, tile: int
    ) -> dict[Node, Node]:
        joined = {node: body.pieces[node] for node in results if node in body.pieces}
        tiled = body.masks | body.entries
        if not tiled:
            raise UnsuitableError("reads no rows", region.root)
        if written := [node for node in (*tiled, *body.wholes) if self.is_changing(node)]:
            raise UnsuitableError("is written in place", written[0])
        inputs = [*tiled.values(), *body.wholes.values(), *body.totals.values()]
        module, symbols = finished(body.write, inputs, list(joined.values()))
        sides = [side for total in body.totals.values() for side in shape(total)]
        sides += [side for piece in joined.values() for side in (region.rows, shape(piece)[1])]
        settings = {
            "tile": tile,
            "masks": len(body.masks),
            "entries": len(tiled),
            "totals": len(body.totals),
            "dtypes": [_nodes.value(x).dtype for x in (*body.totals.values(), *joined.values())],
        }
        copied = (
            inner
            for node, inner in tiled.items()
            if not (body.rows.is_even and _torch.surely_contiguous(_nodes.value(node)))
        )
        program = self.program(module, settings, region.rows, list(copied))
        wholes = outer.program(program, [*tiled, *body.wholes], [*sides, *symbols])
        made = {}
        for node, whole in zip([*body.totals, *joined], wholes, strict=True):
            if node in joined:
                whole = body.rows.cut(whole, region.frames[region.ends.get(node, node)].cuts)
            made[node] = outer.reshape(outer.cast(whole, _nodes.value(node).dtype), shape(node))
        return made

    def is_changing(self, node: Node) -> bool:
        is_view = _nodes.is_view(node)
        return node in self.changing or (is_view and self.is_changing(node.all_input_nodes[0]))

    def program(
        self, body: GraphModule, settings: dict[str, Any], rows: Any, copied: list[Node]
    ) -> Program:
        """Describes the loop. Each tile rereads the weights and totals, so small tiles cost."""
        tile, costs = settings["tile"], body_costs(body, self.fusion)
        runs = (_torch.expression(rows) + tile - 1) // tile
        return Program(
            name="loop",
            body=body,
            settings=settings,
            tiles=-(-_torch.traced_size(rows) // tile),
            flops=runs * costs.flops,
            scalar_ops=runs * costs.scalar_ops,
            traffic=runs * costs.traffic,
            launches=runs * costs.launches,
            communicates=any(map(_nodes.is_collective, _nodes.calls(body.graph))),
            workspace=sum(_work.copy_bytes(_nodes.value(node)) for node in copied),
        )


def finished(write: Writer, inputs: list[Node], results: list[Node]) -> tuple[GraphModule, Any]:
    """Returns the body's module, and the symbolic sizes that it takes after `inputs`."""
    graph = write.graph
    graph.output_node().args = (tuple(results),)
    sizes = [node for node in graph.find_nodes(op="placeholder") if node not in inputs]
    used = _torch.symbols_in(_nodes.value(node) for node in graph.nodes if node not in sizes)
    for node in list(sizes):
        if not (node.users or _torch.symbols_in([_nodes.value(node)]) & used):
            sizes.remove(node)
            graph.erase_node(node)
    _nodes.move_to_front(graph, [*inputs, *sizes])
    for node in graph.nodes:  # A body saves nothing, so only its loop is in a checkpoint.
        node.meta.pop("recompute", None)
    return GraphModule({}, graph), [_nodes.value(node) for node in sizes]


class Costs(NamedTuple):
    flops: Any
    scalar_ops: Any
    traffic: Any
    launches: int


def body_costs(body: GraphModule, fusion: Fusion) -> Costs:
    """Returns what one tile costs, with the storing of its results."""
    fused = fusion(body)
    calls = [node for node in _nodes.calls(body.graph) if not _nodes.is_view(node)]
    calls = [node for node in calls if _work.tensors(_nodes.value(node))]
    kernels = [node for node in calls if fused.get(node.name) != "inline"]
    stored = {each for node in kernels for each in node.all_input_nodes if each.name in fused}
    traffic = sum(map(_work.traffic, [*kernels, *stored]))
    traffic += 2 * sum(_work.dense_bytes(_nodes.value(x)) for x in _nodes.results(body.graph))
    flops, scalar_ops = sum(map(_work.flops, calls)), sum(map(_work.scalar_ops, calls))
    return Costs(flops, scalar_ops, traffic, len(kernels) + _LAUNCHES)


def _keep_products_whole(region: Region) -> None:
    """Takes a 16-bit weight's gradient out of the loop if one matmul of all rows needs less.

    One matmul holds its wide operand whole. A float32 accumulator holds twice the weight's bytes.
    """
    rows = _torch.traced_size(region.rows)
    for node, wide in list(region.ends.items()):
        is_turned = region.frames[wide].axis == -2
        is_gradient = kind_of(node) == "product" and (is_turned or wide is not node.args[-2])
        if not is_gradient or summed_in(node) == _nodes.value(node).dtype:
            continue
        factor: Any = wide.args[0] if is_turned and len(wide.users) == 1 else wide
        is_plain = factor in region.frames and region.frames[factor].axis == -1
        is_few = rows < 2 * min(map(_torch.traced_size, shape(node)))
        if is_few and is_plain and _torch.surely_contiguous(_nodes.value(factor)):
            del region.ends[node]
            if is_turned:
                del region.frames[wide]
