"""How much a compiled region may hold: no more than the graph's peak on ATen kernels.

Fusion usually lowers memory, but it can raise it: a fused kernel holds all of its inputs and
outputs at once, and an op that joins an earlier kernel allocates early. A library op also has
scratch memory that nothing here can see, so it may run only at a level at which ATen runs an op
of the same kind and size.
"""

import itertools
import operator
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from tightfit_regional import _torch
from tightfit_regional._inductor.footprint import Call, Moment, storage_bytes
from tightfit_regional._nodes import is_view, leaves
from tightfit_regional._pieces.outline import Piece

# In meta, because a region's result takes over the meta of the node that it replaces.
_HOLDS = "tightfit_holds"
_MATRIX_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")


@dataclass(eq=False)
class _Storage:
    size: int
    last_use: int


class Allowance:
    """Simulates `graph` at its traced sizes. Make it before replacing any of the graph's ops."""

    def __init__(self, graph: Graph, *, owns_inputs: bool) -> None:
        self._position = {node: index for index, node in enumerate(graph.nodes)}
        made: list[list[_Storage]] = []
        for node, index in self._position.items():
            made.append([])
            node.meta[_HOLDS] = _holdings(node, made[-1], index, owns_inputs)
            if node.target is operator.getitem:
                continue  # it reads its own element alone, and whoever reads that counts
            for source in node.all_input_nodes:
                for storage in filter(None, leaves(source.meta[_HOLDS])):
                    storage.last_use = index

        freed: dict[int, int] = defaultdict(int)
        self._before = [0]
        self._peak = 0
        self._calls: dict[Call, int] = {}
        for node, index in self._position.items():
            size = sum(storage.size for storage in made[index])
            for storage in made[index]:
                freed[storage.last_use] += storage.size
            level = self._before[-1] + size
            self._before.append(level - freed[index])
            self._peak = max(self._peak, level)
            call = _name(node), size
            self._calls[call] = max(self._calls.get(call, 0), level)

    def admits(self, piece: Piece, ops: Sequence[Node], moments: Sequence[Moment]) -> bool:
        first, last = self._position[ops[0]], self._position[ops[-1]]
        dying: dict[_Storage, set[int]] = defaultdict(set)
        for position, source in enumerate(piece.inputs):
            storage = source.meta.get(_HOLDS)
            if storage is not None and storage.last_use <= last:
                dying[storage].add(position)

        def level(moment: Moment) -> int:
            freed = sum(s.size for s, names in dying.items() if not names & moment.inputs)
            return self._before[first] + moment.allocated - freed

        def limit(moment: Moment) -> int:
            return self._calls.get(moment.call, self._peak) if moment.call else self._peak

        leaves_more = level(moments[-1]) > self._before[last + 1]
        return not leaves_more and all(level(moment) <= limit(moment) for moment in moments)


def divide(ops: Sequence[Node]) -> list[Sequence[Node]]:
    """Smaller runs, with less for a compiler to reorder: cut around library ops, or else in two."""
    cuts = {0, len(ops)}
    for index, node in enumerate(ops):
        name = _name(node)
        is_aten = getattr(node.target, "namespace", None) == "aten"
        if name in _MATRIX_PRODUCTS or "convolution" in name or "attention" in name or not is_aten:
            cuts |= {index, index + 1}
    ends = sorted(cuts if len(cuts) > 2 else cuts | {len(ops) // 2})
    return [ops[start:end] for start, end in itertools.pairwise(ends)]


def _name(node: Node) -> str:
    return getattr(getattr(node.target, "overloadpacket", None), "__name__", "")


def _holdings(node: Node, made: list[_Storage], index: int, owns_inputs: bool) -> Any:
    """The storage under each of the node's results. None stands for memory that is not ours."""
    if node.op == "placeholder":
        if not owns_inputs or node.name.startswith(("primals", "tangents")):
            return None
    elif node.op != "call_function":
        return None
    elif is_view(node):
        base = node.all_input_nodes[0].meta[_HOLDS]
        element = node.args[-1]
        return base[element] if isinstance(base, list) and isinstance(element, int) else base
    read = {
        _torch.storage_id(value): storage
        for source in node.all_input_nodes
        if isinstance(value := source.meta.get("val"), torch.Tensor)
        for storage in [source.meta[_HOLDS]]
    }

    def holding(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [holding(item) for item in value]
        if not isinstance(value, torch.Tensor):
            return None
        if _torch.storage_id(value) not in read:
            made.append(_Storage(storage_bytes(value), index))
            return made[-1]
        return read[_torch.storage_id(value)]

    return holding(node.meta.get("val"))
