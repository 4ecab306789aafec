"""Which storage each FX node stands for. Extraction and emission both number them this way."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from tightfit_graph import _torch
from tightfit_graph._fx import nodes as _nodes


@dataclass(frozen=True, slots=True)
class Root:
    """An input or a result: `node`, or the element of it that `path` leads to."""

    node: Node
    path: tuple[int, ...]
    value: Any


class Values:
    """Splits nodes into `calls`, which are scheduled, and the rest, which are rebuilt on demand.

    The rest are views, tuple elements, constants and arithmetic on sizes.
    """

    def __init__(self, graph: Graph) -> None:
        self.roots: list[Root] = []
        self.calls: list[Node] = []
        self.holds: dict[Node, Any] = {}
        """The root whose memory the node points into; a list for a tuple; None for a constant."""
        self.needs: dict[Node, tuple[int, ...]] = {}
        """The roots that are needed to rebuild the node."""
        self.made: dict[Node, list[int]] = {}
        """The roots that an input or a call creates."""
        self.rebuilt: set[Node] = set()
        self.addressed: set[Node] = set()
        """The `as_strided` views, which address storage directly and so are wrong on a copy."""
        for node in graph.nodes:
            if node.op != "output":
                self._add(node)

    def reads(self, node: Node) -> tuple[int, ...]:
        return tuple(dict.fromkeys(r for arg in node.all_input_nodes for r in self.needs[arg]))

    def held_by(self, nodes: Any) -> list[int]:
        """Returns the roots that the nodes in a nested list point into."""
        held = [self.holds[node] for node in _torch.tree_leaves(nodes) if isinstance(node, Node)]
        return _indices(held)

    def _add(self, node: Node) -> None:
        if node.op == "get_attr" or _nodes.is_scalar_arithmetic(node):
            self._derive(node, None)
        elif node.op != "placeholder" and isinstance(_nodes.value(node), int | float):
            self.holds[node], self.needs[node] = None, ()
        elif _nodes.is_view(node):
            self._derive(node, self.holds[node.all_input_nodes[0]])
        elif _nodes.is_joined_wait(node):
            self._hold(node, self.holds[node.all_input_nodes[0]])
        elif _nodes.is_getitem(node):
            whole: Any = node.args[0]
            if whole in self.rebuilt:
                self._derive(node, self.holds[whole])
            else:
                self._hold(node, self.holds[whole][node.args[1]])
        else:
            self.made[node] = []
            if node.op != "placeholder":
                self.calls.append(node)
            if (written := _torch.written(node)) and _torch.returns_alias(node.target):
                self.holds[node], self.needs[node] = self.holds[written[0]], self.needs[written[0]]
            else:
                self._hold(node, self._number(node, (), _nodes.value(node)))

    def _derive(self, node: Node, held: Any) -> None:
        self.rebuilt.add(node)
        if "as_strided" in _nodes.name(node.target) or self.addressed & set(node.all_input_nodes):
            self.addressed.add(node)
        self.holds[node], self.needs[node] = held, self.reads(node)

    def _hold(self, node: Node, held: Any) -> None:
        self.holds[node], self.needs[node] = held, tuple(_indices(held))

    def _number(self, node: Node, path: tuple[int, ...], value: Any) -> Any:
        if isinstance(value, tuple | list) and not isinstance(value, torch.Size):
            return [self._number(node, (*path, i), item) for i, item in enumerate(value)]
        if value is None and (path or (node.op != "placeholder" and not node.users)):
            return None
        if value is None and any(map(_nodes.is_getitem, node.users)):
            raise ValueError(
                f"The node {node.name} has no meta['val'], so its memory is unknown. "
                "Pass a graph that AOTAutograd traced, or run fake tensor propagation on it."
            )
        self.made[node].append(len(self.roots))
        self.roots.append(Root(node, path, value))
        return len(self.roots) - 1


def _indices(held: Any) -> list[int]:
    if isinstance(held, list):
        return [index for item in held for index in _indices(item)]
    return [] if held is None else [held]
