"""Reads an attention mask as a function that makes any tile of it from smaller tensors.

The function is the mask's pointwise ops and lookups, up to the tensors that do not vary with both
the query and the key. It has no shapes of its own: broadcasting its operands gives them.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from tightfit_graph import _torch
from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._fx.programs import Program
from tightfit_graph._rewrites.regions import row_ops as ops
from tightfit_graph._rewrites.regions.row_ops import kind_of, shape
from tightfit_graph._rewrites.writer import Writer, same_shape

MASK_COPIES = 3
"""The copies of a mask's tile: the tile, its aligned copy, and the booleans behind it."""
_LAUNCHES = 12
"""The launches that reading one tile of a mask takes."""


@dataclass(frozen=True)
class Mask:
    function: GraphModule
    tables: tuple[Node, ...]
    """The function's first operands, which it indexes into."""
    parts: tuple[Node, ...]
    """The other operands. The function gets the slice of each that broadcasts against a tile."""


class MaskSpans:
    """Adds the op that reads a mask at run time, once for all the layers that use it."""

    def __init__(self) -> None:
        self._made: dict[Any, list[Node]] = {}

    def of(
        self, write: Writer, mask: Mask, sizes: list[Any], tile: int, has_blocks: bool
    ) -> list[Node]:
        """Returns the mask's spans and blocks. `sizes` are the batch, the queries and the keys."""
        batch, queries, keys = map(_torch.expression, sizes)
        work = batch * queries * keys * len(mask.function.graph.nodes)
        program = Program(
            name="mask_spans",
            body=mask.function,
            settings={"tile": tile, "tables": len(mask.tables), "has_blocks": has_blocks},
            tiles=1,
            flops=0,
            scalar_ops=work,
            traffic=work,
            launches=_LAUNCHES * queries // tile,
            workspace=mask_bytes(batch, tile, keys),
        )
        operands = [*mask.tables, *mask.parts]
        if (key := (program.register(), *operands, batch, queries, keys)) not in self._made:
            self._made[key] = write.program(program, operands, sizes)
        return self._made[key]


def mask_bytes(batch: Any, tile: int, keys: Any) -> Any:
    """Returns the bytes of a mask's tile, whose intermediate values may be int64 positions."""
    return MASK_COPIES * batch * tile * keys * torch.int64.itemsize


def read_mask(mask: Node) -> Mask:
    graph, inputs, made = Graph(), dict[tuple[Node, bool], Node](), dict[Node, Node]()

    def given(node: Node, is_table: bool = False) -> Node:
        if (node, is_table) not in inputs:
            inputs[node, is_table] = graph.placeholder(f"given_{len(inputs)}")
        return inputs[node, is_table]

    def value(node: Node) -> Node:
        node = _without_views(node)
        if node in made:
            return made[node]
        if not (_is_square(node) and _is_pointwise(node)):
            return given(node)
        is_lookup = ops.short_name(node) == "index"
        args = map_arg(node.args[is_lookup:], value)
        args = (given(node.all_input_nodes[0], is_table=True), *args) if is_lookup else args
        made[node] = graph.call_function(node.target, args, node.kwargs)  # type: ignore[arg-type]
        return made[node]

    graph.output((value(mask),))
    order = sorted(inputs, key=lambda key: not key[1])
    _nodes.move_to_front(graph, [inputs[key] for key in order])
    tables, parts = ([node for node, kind in order if kind == wanted] for wanted in (True, False))
    return Mask(GraphModule({}, graph), tuple(tables), tuple(parts))


def _is_square(node: Node) -> bool:
    sides = shape(node)
    return len(sides) >= 2 and not any(map(ops.is_one, sides[-2:]))


def _is_pointwise(node: Node) -> bool:
    operands = [_nodes.value(each) for each in node.all_input_nodes]
    if not all(isinstance(each, torch.Tensor) for each in operands):
        return False
    if any(isinstance(each, Node) for each in node.kwargs.values()):
        return False
    if ops.short_name(node) != "index":
        return kind_of(node) == "map"
    indices: Any = node.args[1]
    is_whole = len(indices) == operands[0].dim() and None not in indices
    return is_whole and all(_nodes.value(index).dtype != torch.bool for index in indices)


def _without_views(node: Node) -> Node:
    """Returns the tensor that `node` is a broadcast, a view or an aligned copy of."""
    name, source = ops.short_name(node), next(iter(node.all_input_nodes), node)
    if source is node or not _nodes.is_tensor(source):
        return node
    own, theirs = shape(node), shape(source)
    is_same = same_shape([1] * (len(own) - len(theirs)) + theirs, own)
    if name == "expand" or (is_same and kind_of(node) in ("reshape", "slice")):
        return _without_views(source)
    if name == "slice" and ops.short_name(source) == "constant_pad_nd":
        given, (unpadded, padding, *_) = _torch.arguments(node), source.args
        is_tail = not given["start"] and given["step"] == 1 and padding[0] == 0  # type: ignore[index]
        if is_tail and len(padding) == 2 and same_shape(own, shape(unpadded)):  # type: ignore[arg-type]
            return _without_views(source.all_input_nodes[0])
    return node
