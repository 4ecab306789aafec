"""Removes dead nodes and merges equal ones, so that a value is held once."""

from collections.abc import Hashable
from typing import Any

from torch.fx import Graph, Node

from tightfit_graph import _torch
from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._fx.kernels import adopt_kernels


def simplify(graph: Graph) -> None:
    adopt_kernels(graph)
    _drop_dead(graph)
    _merge_equal(graph)
    _drop_dead(graph)


def _drop_dead(graph: Graph) -> None:
    for node in reversed(graph.nodes):
        if not (node.users or node.op in ("placeholder", "output") or _nodes.must_run(node)):
            graph.erase_node(node)


def _merge_equal(graph: Graph) -> None:
    distinct = _must_stay_distinct(graph)
    first: dict[Hashable, Node] = {}
    for node in graph.nodes:
        if _torch.written(node):
            first.clear()
        elif node not in distinct and (key := _identity(node)) is not None:
            twin = first.setdefault(key, node)
            if twin is not node and node.op != "placeholder":
                if node.meta.get(_torch.UNCHECKED):
                    twin.meta[_torch.UNCHECKED] = True
                node.replace_all_uses_with(twin)


def _must_stay_distinct(graph: Graph) -> set[Node]:
    """Returns the returned and mutated nodes, with their bases. Merging would alias two tensors."""
    exposed = list(graph.output_node().all_input_nodes)
    for node in _nodes.calls(graph):
        opaque = not _torch.is_op(node.target) and _nodes.is_opaque(node)
        exposed += node.all_input_nodes if opaque else _torch.written(node)

    def base(node: Node) -> list[Node]:
        return node.all_input_nodes[:1] if _nodes.is_getitem(node) or _nodes.is_view(node) else []

    exposed = [node for node in exposed if not isinstance(_nodes.value(node), _nodes.SCALARS)]
    return _nodes.reachable(exposed, base)


def _identity(node: Node) -> Hashable | None:
    if _torch.binds_symbols(node):
        return None
    if node.op == "placeholder" or _nodes.is_size_query(node):
        size = _nodes.value(node)
        is_primal_size = isinstance(size, _nodes.SCALARS) and not _nodes.is_tangent(node)
        from_backward = node.op != "placeholder" and _torch.traced_side(node) == "backward"
        if is_primal_size and (symbolic := _torch.expression(size)).free_symbols:
            return (symbolic, from_backward and not symbolic.is_Symbol)
        return None
    if not _nodes.is_getitem(node):
        if not _torch.is_op(node.target) or "empty" in _nodes.name(node.target):
            return None
        if _nodes.must_run(node) or _nodes.is_opaque(node):
            return None
    # Forward and backward stay apart, as do checkpointed regions: sharing keeps a value longer.
    where = _torch.traced_side(node), _torch.checkpoint_tag(node), _torch.checkpoint_region(node)
    marks = repr(node.meta.get("custom"))
    return node.target, _literal(node.args), _literal(tuple(node.kwargs.items())), where, marks


def _literal(argument: Any) -> Hashable:
    """Returns a hashable form of an argument that tells 1 from 1.0 and True, and 0.0 from -0.0."""
    if isinstance(argument, Node):
        return argument
    if isinstance(argument, tuple | list):
        return tuple(map(_literal, argument))
    return repr(argument)
