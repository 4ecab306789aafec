"""Finds the outputs of Dynamo's graph from which it also computes other outputs."""

from collections import defaultdict

from torch.fx import GraphModule, Node

from tightfit_graph._dynamo.writes import storages_of, tensors_of, written_by
from tightfit_graph._fx import nodes as _nodes


def feeding(graph: GraphModule) -> list[tuple[int, int]]:
    """Returns the pairs of a value and one computed from it, among those that the caller can reach.

    Only values that carry a gradient count. Each is given as a position in the graph's outputs
    followed by its inputs.
    """
    results = _nodes.results(graph.graph)
    writes = {node: written_by(node) for node in graph.graph.nodes}
    written = {storage for each in writes.values() for x in each for storage in storages_of(x)}
    reached = {
        i: node
        for i, node in enumerate([*results, *graph.graph.find_nodes(op="placeholder")])
        if _carries_gradient(node) and (node.op != "placeholder" or storages_of(node) & written)
    }
    # Several nodes stand for one tensor after `x.relu_()`, or a cast that changes nothing.
    places = defaultdict[int, set[int]](set)
    for i, node in reached.items():
        places[id(node.meta["example_value"])].add(i)
    made_from, stored = dict[Node, set[int]](), defaultdict[int, set[int]](set)

    def features_in(node: Node) -> set[int]:
        return made_from.get(node, set()).union(*(stored[each] for each in storages_of(node)))

    for node in graph.graph.nodes if len(reached) > 1 else ():
        made_from[node] = set()
        for source in filter(_carries_gradient, node.all_input_nodes):
            made_from[node] |= features_in(source) | places[id(source.meta["example_value"])]
        for target in filter(_carries_gradient, writes[node]):
            for storage in storages_of(target):
                stored[storage] |= made_from[node]
    return [(i, j) for j, node in reached.items() for i in features_in(node) if i != j]


def _carries_gradient(node: object) -> bool:
    return isinstance(node, Node) and any(each.requires_grad for each in tensors_of(node))
