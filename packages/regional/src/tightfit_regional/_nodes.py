"""Questions about an FX node: its kind, its traced value and its subgraphs."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from tightfit_regional import _torch

SCALARS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float, bool)

_aten = torch.ops.aten
_SIZE_READS = (
    _aten.sym_size.int,
    _aten.sym_stride.int,
    _aten.sym_numel.default,
    _aten.sym_storage_offset.default,
)


def is_view(node: Node) -> bool:
    """True if `node` is a view or picks an item of a tuple, and so allocates nothing."""
    return node.target is operator.getitem or _torch.is_view_op(node.target)


def is_size(node: Node) -> bool:
    """True if `node` reads a size or does arithmetic on sizes."""
    if node.op != "call_function" or not isinstance(node.meta.get("val"), SCALARS):
        return False
    return node.target in _SIZE_READS or all(
        isinstance(source.meta.get("val"), SCALARS) for source in node.all_input_nodes
    )


def subgraphs(node: Node) -> list[GraphModule]:
    """Returns the graphs that a higher-order op runs."""
    held = (attribute(source) for source in node.all_input_nodes if source.op == "get_attr")
    return [value for value in held if isinstance(value, GraphModule)]


def attribute(node: Node) -> Any:
    return operator.attrgetter(str(node.target))(node.graph.owning_module)


def traced(node: Node) -> Any:
    """Returns the fake value that tracing recorded for `node`."""
    if "val" not in node.meta and node.users:
        raise ValueError(
            f"Node {node.name!r} has no meta['val'], so its type and size are unknown. "
            "Give this compiler a graph traced by AOTAutograd or make_fx."
        )
    return node.meta.get("val")


def leaves(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in leaves(item)]
    return [value]


def values_in(graph: Graph) -> list[Any]:
    """Returns the traced values of all the nodes of `graph`, with tuples flattened."""
    return leaves([node.meta.get("val") for node in graph.nodes])


def nested(graph: GraphModule) -> Iterator[GraphModule]:
    """Yields `graph` and every graph inside it, once each."""
    return (module for module in graph.modules() if isinstance(module, GraphModule))
