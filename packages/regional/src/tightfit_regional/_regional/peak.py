"""Checks that a compiled region does not raise the peak that its graph has on ATen kernels.

Fusion usually lowers memory, but it can raise it: a fused kernel holds all of its inputs and
outputs at once, and an op that joins an earlier kernel allocates early. A library op also has
scratch memory that is not visible here. So a region may run such an op only while it holds no more
than the graph holds, on ATen kernels, at an op of the same kind and size.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from torch.fx import GraphModule, Node

from tightfit_regional import _torch
from tightfit_regional._inductor.generated import Generated
from tightfit_regional._inductor.timeline import Blocks, Memory, PiecewiseGraph, union
from tightfit_regional._nodes import values_in
from tightfit_regional._pieces.outline import Piece

# Kept in meta, because a region's result takes over the meta of the node that it replaces.
_BLOCKS = "tightfit_blocks"
_MATRIX_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")


class PeakCheck:
    """Follows `graph` at its traced sizes. Create it before replacing any of the graph's ops.

    With `owns_inputs`, the graph is a backward, and frees each saved activation after its last use.
    """

    def __init__(self, graph: GraphModule, *, owns_inputs: bool) -> None:
        self._sizes = _torch.traced_sizes(values_in(graph.graph))
        self._aten = aten = Memory(self._sizes, lambda *_: 0)
        inputs = [
            aten.allocate(node.meta.get("val"))
            if owns_inputs and not node.name.startswith(("primals", "tangents"))
            else Blocks()
            for node in graph.graph.find_nodes(op="placeholder")
        ]
        aten.follow(PiecewiseGraph(graph), inputs)
        self._during = dict(aten.samples)
        self._peak = max(self._during.values(), default=0)
        self._position = {node: index for index, node in enumerate(graph.graph.nodes)}
        self._last_use: dict[object, int] = {}
        self._most_during: dict[tuple[str, int], int] = {}
        for node, index in self._position.items():
            node.meta[_BLOCKS] = union(aten.held.get(node, ()))
            self._last_use |= dict.fromkeys(_blocks_of(node.all_input_nodes), index)
            if node.name in self._during and _op_name(node) not in _MATRIX_PRODUCTS:
                kind, held = self._kind(node), self._during[node.name]
                self._most_during[kind] = max(self._most_during.get(kind, 0), held)

    def fits(self, piece: Piece, ops: Sequence[Node], code: Generated) -> bool | None:
        """True if `code` can replace `ops` within the peak. None if the code cannot be read."""
        last = self._position[ops[-1]]
        freed = [
            Blocks(block for block in _blocks_of([source]) if self._last_use[block] <= last)
            for source in piece.inputs
        ]
        memory = Memory(self._sizes, self._room_for_scratch)
        results = memory.follow(code, freed)
        if memory.unread or not results:
            return None
        outside = self._during[ops[0].name] - _bytes(_blocks_of(ops[:1])) - _bytes(union(freed))
        peak = outside + max((held for _, held in memory.samples), default=0)
        leaves_more = _bytes(union(results)) > _bytes(_blocks_of(piece.outputs))
        return peak <= self._peak and not leaves_more

    def _room_for_scratch(self, node: Node, *_: Any) -> int:
        """Returns how far below the peak ATen stays when it runs an op like `node`."""
        return self._peak - self._most_during.get(self._kind(node), self._peak)

    def _kind(self, node: Node) -> tuple[str, int]:
        return _op_name(node), _bytes(union(self._aten.allocate(node.meta.get("val"))))


def divide(ops: Sequence[Node]) -> list[Sequence[Node]]:
    """Cuts a run around its library ops, or else in half, so that Inductor can reorder less."""
    cuts = {0, len(ops)}
    for index, node in enumerate(ops):
        name = _op_name(node)
        is_aten = getattr(node.target, "namespace", None) == "aten"
        if name in _MATRIX_PRODUCTS or "convolution" in name or "attention" in name or not is_aten:
            cuts |= {index, index + 1}
    ends = sorted(cuts if len(cuts) > 2 else cuts | {len(ops) // 2})
    return [ops[start:end] for start, end in pairwise(ends)]


def _op_name(node: Node) -> str:
    return getattr(getattr(node.target, "overloadpacket", None), "__name__", "")


def _blocks_of(nodes: Sequence[Node]) -> Blocks:
    return union([node.meta.get(_BLOCKS, ()) for node in nodes])


def _bytes(blocks: Blocks) -> int:
    return sum(block.bytes for block in blocks)
