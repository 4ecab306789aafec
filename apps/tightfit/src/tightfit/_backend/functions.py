"""Leaves uncompiled each `autograd.Function` whose backward shares memory with the script.

A compiled backward works on its own copy of what the forward returned or wrote. So it would neither
change a returned tensor, nor see what a later forward has done to a buffer.
"""

from collections.abc import Iterable, Iterator
from functools import partial

from torch.fx import GraphModule, Node

from tightfit import _torch
from tightfit._backend.writes import storages_of, tensors_of, written_by


def break_at_sharing_functions(graph: GraphModule) -> bool:
    """Changes Dynamo's graph so that tracing it again breaks at each. False if it has none."""
    nodes = [node for node in graph.graph.nodes if _shares_memory(graph, node)]
    if nodes:
        _torch.drop_spare_results(graph)
        for node in nodes:
            node.target = _torch.untraced(partial(node.target))
        graph.recompile()
    return bool(nodes)


def _shares_memory(graph: GraphModule, outer: Node) -> bool:
    for node in _in_forward([outer]):
        results, saved = _torch.function_parts(node) or ([], [])
        changed = _storages(x for x in saved if any(map(_torch.was_written, tensors_of(x))))
        if not changed:
            continue
        inputs = _storages(graph.graph.find_nodes(op="placeholder"))
        returned = _storages(graph.graph.output_node().all_input_nodes)
        if returned & storages_of(outer):  # Dynamo has other examples for them inside the function.
            returned |= _storages(results)
        early, late = _written(graph.graph.nodes), _written(_torch.bodies_of(node)[1].graph.nodes)
        if changed & ((inputs & early) | ((returned - inputs) & late)):
            return True
    return False


def _in_forward(nodes: Iterable[Node]) -> Iterator[Node]:
    """With those of their subgraphs, but for a function's backward."""
    for node in nodes:
        yield node
        for body in _torch.bodies_of(node)[: 1 if _torch.function_parts(node) else None]:
            yield from _in_forward(body.graph.nodes)


def _written(nodes: Iterable[Node]) -> set[int]:
    plain = (node for node in _in_forward(nodes) if not _torch.bodies_of(node))
    return _storages(target for node in plain for target in written_by(node))


def _storages(nodes: Iterable[Node]) -> set[int]:
    return {storage for node in nodes for storage in storages_of(node)}
