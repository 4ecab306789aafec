"""What the nodes of a graph from Dynamo hold, and which tensors they write to in place."""

import inspect
import operator
from collections.abc import Iterable

import torch
from torch.fx import GraphModule, Node

from tightfit_graph import _torch

_ASSIGNMENTS = {
    *("setitem", "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "imatmul"),
    *("iand", "ior", "ixor", "ilshift", "irshift"),
}
_HOMES = "torch", "_operator", "builtins", "math"


def tensors_of(node: Node) -> list[torch.Tensor]:
    """Returns the fake tensors that stand for a node's result, as the graph leaves them."""
    values = _torch.tree_leaves(node.meta.get("example_value"))
    return [each for each in values if isinstance(each, torch.Tensor)]


def storages_of(node: Node) -> set[int]:
    return {_torch.storage_id(each) for each in tensors_of(node) if each.layout == torch.strided}


def storages_of_all(nodes: Iterable[Node]) -> set[int]:
    return {storage for node in nodes for storage in storages_of(node)}


def name_of(node: Node) -> str | None:
    """Returns the name of what a node calls, or None if that is not torch's or Python's."""
    target = node.target
    if isinstance(target, str):
        return target.strip("_") if target.endswith("__") else target
    home = str(getattr(target, "__module__", None) or "torch").partition(".")[0]
    is_known = home in _HOMES and not _torch.is_opaque(target)
    return getattr(target, "__name__", "").partition(".")[0] if is_known else None


def written_by(node: Node) -> list[Node]:
    """Returns the inputs that a node writes to. For an opaque call, all that it may write to."""
    if not node.op.startswith("call_"):
        return []
    if (name := name_of(node)) is None:
        has_result = bool(tensors_of(node))
        sources = node.all_input_nodes
        return [x for x in sources if not has_result or any(map(_torch.was_written, tensors_of(x)))]
    is_in_place = name.endswith("_") and not hasattr(operator, name)
    targets = node.args[:1] if is_in_place or name in _ASSIGNMENTS or _asks_in_place(node) else ()
    found = _torch.tree_leaves((targets, node.kwargs.get("out")))
    return [each for each in found if isinstance(each, Node)]


def written_through_data(graph: GraphModule) -> list[int]:
    """Returns the positions of the inputs that the graph changes through their `.data`."""

    def writes(user: Node, node: Node) -> bool:
        name = getattr(user.target, "__name__", "")
        if name == "_get_data_attr":
            return _torch.was_written(user.meta["example_value"])
        return name in ("set_", "shallow_copy_data_") and user.args[0] is node

    inputs = enumerate(graph.graph.find_nodes(op="placeholder"))
    return [i for i, node in inputs if any(writes(user, node) for user in node.users)]


def _asks_in_place(node: Node) -> bool:
    """True for a call such as `relu(x, inplace=True)`."""
    if not inspect.isfunction(node.target):
        return False
    given = dict(zip(node.target.__code__.co_varnames, node.args, strict=False)) | node.kwargs
    return given.get("inplace") is True
