"""Brings the collectives of graphs that ranks planned apart into one order.

Ranks may repeat different gathers at different moments. Between two other collectives, each rank
runs a common supersequence of all the ranks' gathers, and drops the results that it has no use for.
The other collectives carry activations, so no rank can add one: they must already match.
"""

import copy
from collections import Counter, deque
from collections.abc import Sequence
from itertools import takewhile

from torch.fx import GraphModule, Node

from tightfit_graph import _torch
from tightfit_graph._fx import gathers as _gathers
from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._fx.programs import program_of

_OTHER = -1


class Collectives:
    """The collectives of an extracted joint graph. The methods take graphs emitted from it."""

    def __init__(self, joint: GraphModule) -> None:
        self._recipes = _gathers.noted(joint.graph)
        of_head: str | None = joint.graph.output_node().meta.get(_gathers.HEAD_GROUP)
        self.group = _nodes.group_name(self._recipes[0][-1]) if self._recipes else of_head
        """The name of the process group on which gathers may be added, moved or split, if any."""

    def outline(self, graph: GraphModule) -> str:
        """Returns a summary of the collectives that must be equal on all ranks of the group."""
        results = (_nodes.value(steps[-1]) for steps in self._recipes)
        gathers = [(tuple(result.shape), result.dtype) for result in results]
        others = [
            (_nodes.name(node.target), _nodes.group_name(node) == self.group, _in_each_tile(node))
            for node in filter(_nodes.is_launch, graph.graph.nodes)
            if _gathers.number(node) is None
        ]
        return repr((gathers, others))

    @staticmethod
    def order(graph: GraphModule) -> tuple[int, ...]:
        """Returns the order, which may differ by rank: each gather's number, and -1 for others."""
        return tuple(map(_number, filter(_nodes.is_launch, graph.graph.nodes)))

    @staticmethod
    def merged(orders: Sequence[Sequence[int]]) -> tuple[int, ...]:
        """Returns one order that contains each of `orders`, whose outlines must be equal.

        At each point it takes the gather that most ranks wait for. It prefers gathers that no rank
        needs later, since those would have to run again.
        """
        queues = [deque(order) for order in dict.fromkeys(map(tuple, orders))]
        merged: list[int] = []
        while queues := [queue for queue in queues if queue]:
            waiting = Counter(queue[0] for queue in queues if queue[0] != _OTHER)
            ranked = sorted(waiting, key=lambda n: (_comes_later(n, queues), -waiting[n], n))
            merged.append(ranked[0] if ranked else _OTHER)
            for queue in queues:
                if queue[0] == merged[-1]:
                    queue.popleft()
        return tuple(merged)

    def following(self, graph: GraphModule, order: Sequence[int], is_backward: bool) -> GraphModule:
        """Returns a copy of `graph` with gathers added, so that its collectives follow `order`.

        They go where `extract` has reserved memory for them: before a collective, after the last
        collective of a forward, and at the end of a backward.
        """
        joined = copy.deepcopy(graph.graph)
        inputs = {node.name: node for node in joined.find_nodes(op="placeholder")}
        own = deque(filter(_nodes.is_launch, joined.nodes))
        end = joined.output_node()
        if not is_backward:
            last = own[-1] if own else [*inputs.values()][-1]
            end = (_nodes.wait_of(last) or last).next
        for number in order:
            if own and _number(own[0]) == number:
                own.popleft()
                continue
            steps = self._recipes[number]
            copies = {step: inputs[step.name] for step in steps if step.op == "placeholder"}
            with joined.inserting_before(own[0] if own else end):
                for step in (*steps, steps[-1].next):
                    if step not in copies:
                        copies[step] = joined.node_copy(step, copies.__getitem__)
        return _torch.module(graph, joined)


def _number(launch: Node) -> int:
    return _OTHER if (number := _gathers.number(launch)) is None else number


def _in_each_tile(launch: Node) -> list[object]:
    """Returns the shape and dtype of each collective's result in a loop's body."""
    body = program.body if (program := program_of(launch)) else None
    results = map(_nodes.value, filter(_nodes.is_launch, body.graph.nodes if body else ()))
    return [(tuple(result.shape), result.dtype) for result in results]


def _comes_later(number: int, queues: Sequence[deque[int]]) -> bool:
    """True if a rank needs this gather later, but before its next non-gather collective."""
    others = (queue for queue in queues if queue[0] != number)
    return any(number in takewhile(lambda item: item != _OTHER, queue) for queue in others)
