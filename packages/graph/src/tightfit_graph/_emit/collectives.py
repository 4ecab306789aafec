"""Brings the collectives of graphs that ranks planned apart into one order.

Ranks may repeat different gathers at different moments. Between two other collectives, each rank
runs a common supersequence of all the ranks' gathers, and drops the results that it has no use for.
The other collectives carry activations, so no rank can add one: they must already match.
"""

import copy
from collections import Counter, deque
from collections.abc import Sequence

from torch.fx import GraphModule, Node

from tightfit_graph import _torch
from tightfit_graph._fx import gathers as _gathers
from tightfit_graph._fx import nodes as _nodes

_OTHER = -1


class Collectives:
    """Those of one joint graph, after `extract`. The methods take graphs that `emit` made of it."""

    def __init__(self, joint: GraphModule) -> None:
        self._recipes = _gathers.noted(joint.graph)
        self.group = _nodes.group_name(self._recipes[0][-1]) if self._recipes else None
        """The name of the process group on which plans may add or move gathers, if there is one."""

    def outline(self, graph: GraphModule) -> str:
        """What must be equal on all the ranks of the group."""
        results = (_nodes.value(steps[-1]) for steps in self._recipes)
        gathers = [(tuple(result.shape), result.dtype) for result in results]
        others = [
            (_nodes.name(node.target), _nodes.group_name(node) == self.group)
            for node in _launches(graph)
            if _gathers.number(node) is None
        ]
        return repr((gathers, others))

    @staticmethod
    def order(graph: GraphModule) -> tuple[int, ...]:
        """What may differ: the gathers by number, with a mark for each other collective."""
        return tuple(map(_number, _launches(graph)))

    @staticmethod
    def merged(orders: Sequence[Sequence[int]]) -> tuple[int, ...]:
        """One order that contains each of `orders`, whose outlines are equal.

        It takes next the gather that most ranks wait for, but first those that would otherwise
        have to be run again.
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
        """A copy of `graph` with the gathers that it lacks to run `order`.

        They go where `extract` has left room: before a collective, after the last one of a forward,
        and at the end of a backward.
        """
        joined = copy.deepcopy(graph.graph)
        inputs = {node.name: node for node in joined.find_nodes(op="placeholder")}
        own = deque(node for node in joined.nodes if _nodes.is_launch(node))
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


def _launches(graph: GraphModule) -> list[Node]:
    return [node for node in graph.graph.nodes if _nodes.is_launch(node)]


def _number(launch: Node) -> int:
    return _OTHER if (number := _gathers.number(launch)) is None else number


def _comes_later(number: int, queues: Sequence[deque[int]]) -> bool:
    """Whether some rank wants this gather before the next other collective, but not yet."""
    for queue in queues:
        for item in queue if queue[0] != number else ():
            if item == number:
                return True
            if item == _OTHER:
                break
    return False
