"""Builds the forward or the backward graph op by op, and rebuilds views next to their readers."""

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from tightfit_graph import _torch
from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._fx.values import Values
from tightfit_graph._problem import Op, Problem


class Builder:
    def __init__(
        self,
        values: Values,
        problem: Problem,
        replay: Callable[["Builder", Node, Any, Any], Node | None],
        forward: "Builder | None" = None,
    ) -> None:
        self.graph = Graph()
        self.inputs: list[Node] = []
        self.received: dict[Node, Node] = {}
        """In a backward graph, the placeholder for each saved node of the forward."""
        self._values, self._problem, self._replay, self._forward = values, problem, replay, forward
        self._latest: dict[int, Node] = {}
        self._snapshots: dict[Node, Node] = {}
        self._rebuilt: dict[tuple[Any, ...], Node] = {}
        self._segment = 0
        self._ran: set[Node] = set(forward._ran) if forward else set()
        self._root: dict[int, int] = dict(forward._root) if forward else {}
        self._unchecked = {
            root for n in values.holds if n.meta.get(_torch.UNCHECKED) for root in values.held_by(n)
        }

    @property
    def is_backward(self) -> bool:
        return self._forward is not None

    def take(self, placeholder: Node) -> Node:
        """Adds an input of the joint graph as an input of this graph."""
        node = self._placeholder(placeholder)
        self.inputs.append(node)
        self.bind(self._values.made[placeholder][0], node)
        return node

    def receive(self, saved: Node) -> Node:
        """Returns `saved` if it is in this graph, or else the placeholder that receives it."""
        if saved.graph is self.graph:
            return saved
        if saved not in self.received:
            self.received[saved] = self._placeholder(saved)
        return self.received[saved]

    def run(self, op: Op, node: Node) -> None:
        bound = {self._root.get(s, s): self._read(s) for s in op.reads}
        targets = {self._root.get(s, s): self.actual(s) for s in op.overwrites}
        bound |= targets
        args, kwargs = map_arg((node.args, node.kwargs), lambda arg: self._value(arg, bound))
        result = self._replay(self, node, args, kwargs) or self.call(node, args, kwargs)
        if wait := _nodes.wait_of(node):
            result = self.call(wait, (result,), {})
        self._ran.add(node)
        fresh = self._values.made[node]
        before = {root: self._latest.get(root) for root in fresh}
        self._unpack(node, result)
        for storage, root in zip(op.makes, fresh, strict=False):
            if storage != root:  # This op is a duplicate of the node's, with separate results.
                self._root[storage], self._latest[storage] = root, self._latest.pop(root)
                if (earlier := before[root]) is not None:
                    self._latest[root] = earlier
        for storage, root in zip(op.makes[len(fresh) :], targets, strict=True):
            self._root[storage], self._latest[storage] = root, targets[root]

    def results(self, nodes: list[Any], storages: Iterable[int]) -> list[Any]:
        bound = {self._root.get(s, s): self._read(s) for s in storages}
        return [self._value(node, bound) if isinstance(node, Node) else node for node in nodes]

    def hand_over(self, results: list[Any], gradients: Iterable[int]) -> dict[int, Node]:
        """Ends a segment. Returns the `results` that hold `gradients`, by their position."""
        roots = {(self._root.get(storage, storage),) for storage in gradients}
        due = {i: n for i, n in enumerate(results) if self._values.needs.get(n) in roots}
        made = dict(zip(due, self.results(list(due.values()), gradients), strict=True))
        self._segment += 1
        self._rebuilt.clear()  # Views are rebuilt in each segment; only their bases cross.
        return made

    def call(self, like: Node, args: Any, kwargs: Any, target: Any = None, **meta: Any) -> Node:
        """Adds a copy of `like`, or a call of `target` that inherits its metadata."""
        kind = "call_function" if target else like.op
        node = self.graph.create_node(kind, target or like.target, args, kwargs, name=like.name)
        node.meta = like.meta | meta | self._place()
        if like in self._ran:
            node.meta[_nodes.RECOMPUTED] = True
        return node

    def add(self, target: Any, args: tuple[Any, ...], value: Any) -> Node:
        """Adds a call that the joint graph does not have."""
        node = self.graph.call_function(target, args)
        node.meta = {"val": value} | self._place()
        return node

    def _place(self) -> dict[str, Any]:
        marks = {"autograd_backward": self.is_backward, _nodes.SEGMENT: self._segment}
        return {key: mark for key, mark in marks.items() if mark}

    def _placeholder(self, like: Node) -> Node:
        node = self.graph.placeholder(like.name)
        node.target, node.meta = node.name, dict(like.meta)
        node.meta.pop(_nodes.RECOMPUTED, None)
        return node

    def bind(self, root: int, node: Node) -> None:
        self._latest[root] = node
        if root in self._unchecked:
            node.meta[_torch.UNCHECKED] = True

    def _unpack(self, node: Node, result: Node) -> None:
        """Unpacks a tuple result at once, since a whole tuple keeps all its elements alive."""
        held = self._values.holds[node]
        if isinstance(held, list):
            elements: dict[Any, Node] = {}
            for user in filter(_nodes.is_getitem, node.users):
                elements.setdefault(user.args[1], user)
            for index, user in elements.items():
                self._unpack(user, self.call(user, (result, index), {}))
            if len(elements) < len(held) and not all(map(_nodes.is_getitem, node.users)):
                for index in set(range(len(held))) - set(elements):
                    value = _nodes.value(node)[index]
                    element = self.call(node, (result, index), {}, operator.getitem, val=value)
                    self.bind(held[index], element)
        elif held is not None and (node not in self._values.made or self._values.made[node]):
            self.bind(held, result)

    def _read(self, storage: int) -> Node:
        if storage in self._latest or not self._problem.storages[storage].volatile:
            return self.actual(storage)
        assert self._forward is not None
        return self.receive(self._forward._snapshot(storage))

    def actual(self, storage: int) -> Node:
        if storage in self._latest or self._forward is None:
            return self._latest[storage]
        return self.receive(self._forward._latest[storage])

    def _snapshot(self, storage: int) -> Node:
        original = self._latest[storage]
        if original not in self._snapshots:
            place = original
            if original.op == "placeholder":
                place = self.inputs[-1]
            while _nodes.is_getitem(place.next) and place.next.args[0] in original.args:
                place = place.next
            with self.graph.inserting_after(place):
                node = self.graph.create_node(
                    "call_function", torch.ops.aten.clone.default, (original,), name="snapshot"
                )
            node.meta["val"] = _nodes.value(original).detach().clone()
            self._snapshots[original] = node
        return self._snapshots[original]

    def _value(self, node: Node, bound: Mapping[int, Node]) -> Any:
        if node in self._values.rebuilt:
            args, kwargs = map_arg((node.args, node.kwargs), lambda arg: self._value(arg, bound))
            key = (node, *(bound[root] for root in self._values.needs[node]))
            if key not in self._rebuilt:
                self._rebuilt[key] = self.call(node, args, kwargs)
            return self._rebuilt[key]
        if (written := _torch.written(node)) and not self._values.made[node]:
            return self._value(written[0], bound)
        if (held := self._values.holds[node]) is None:
            return _nodes.value(node)
        return _torch.tree_map(lambda root: None if root is None else bound[root], held)
