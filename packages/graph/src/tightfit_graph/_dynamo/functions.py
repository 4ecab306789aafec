"""Mends two ways in which a traced `autograd.Function` can differ from eager."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule, Node

from tightfit_graph import _torch
from tightfit_graph._dynamo.writes import storages_of, storages_of_all, tensors_of, written_by
from tightfit_graph._fx.nodes import subgraphs


def break_at_sharing_functions(graph: GraphModule) -> bool:
    """Has a new trace of the graph break at each function that shares memory with the script.

    A compiled backward works on its own copy of what the forward returned or wrote. So it would
    neither change a returned tensor, nor see what a later forward has done to a buffer. Returns
    False if there is no such function.
    """
    nodes = [node for node in graph.graph.nodes if _shares_memory(graph, node)]
    if nodes:
        drop_spare_results(graph)
        for node in nodes:
            node.target = torch.compiler.disable(partial(node.target))
        graph.recompile()
    return bool(nodes)


def drop_spare_results(graph: GraphModule) -> None:
    """Has each `autograd.Function` in a graph from Dynamo return only what it does in eager.

    In torch 2.11 it also returns its intermediates. One may be the base of its real result, and
    AOTAutograd may then send the gradient to that base, where the backward does not look for it.
    """
    modules = (each for each in graph.modules() if isinstance(each, GraphModule))
    for call in [node for each in modules for node in each.graph.nodes if _calls_function(node)]:
        forward, backward = subgraphs(call)
        output: Any = forward.graph.output_node()
        results, saved = output.args[0]
        kept = {user.args[1] for user in call.users} | {*call.kwargs["non_differentiable_idx"]}
        gradients = enumerate(backward.graph.find_nodes(op="placeholder"))
        spare = {i for i, node in gradients if node.name.startswith("unused_")} - kept
        if spare:
            output.args = (
                (tuple(None if i in spare else x for i, x in enumerate(results)), saved),
            )
            forward.recompile()


def _shares_memory(graph: GraphModule, outer: Node) -> bool:
    for node in filter(_calls_function, _in_forward([outer])):
        results, saved = _function_parts(node)
        changed = storages_of_all(x for x in saved if any(map(_torch.was_written, tensors_of(x))))
        if not changed:
            continue
        inputs = storages_of_all(graph.graph.find_nodes(op="placeholder"))
        returned = storages_of_all(graph.graph.output_node().all_input_nodes)
        if returned & storages_of(outer):  # Dynamo has other examples for them inside the function.
            returned |= storages_of_all(results)
        early, late = _written(graph.graph.nodes), _written(subgraphs(node)[1].graph.nodes)
        if changed & ((inputs & early) | ((returned - inputs) & late)):
            return True
    return False


def _in_forward(nodes: Iterable[Node]) -> Iterator[Node]:
    """Yields the nodes and those of their subgraphs, except a function's backward."""
    for node in nodes:
        yield node
        for body in subgraphs(node)[: 1 if _calls_function(node) else None]:
            yield from _in_forward(body.graph.nodes)


def _written(nodes: Iterable[Node]) -> set[int]:
    plain = (node for node in _in_forward(nodes) if not subgraphs(node))
    return storages_of_all(target for node in plain for target in written_by(node))


def _function_parts(node: Node) -> tuple[list[Node], list[Node]]:
    """Returns what the forward of the `autograd.Function` that a node calls returns and saves."""
    forward, backward = subgraphs(node)
    output: Any = forward.graph.output_node()
    results, saved = output.args[0]
    inputs = backward.graph.find_nodes(op="placeholder")
    returned = [each for each in _torch.tree_leaves(results) if isinstance(each, Node)]
    return returned, inputs[len(inputs) - len(saved) :]


def _calls_function(node: Node) -> bool:
    return getattr(node.target, "__name__", "") == "autograd_function_apply"
