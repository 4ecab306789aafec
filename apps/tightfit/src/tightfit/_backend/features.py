"""Refuses the gradient of a returned feature from which the graph also computes another output.

A compiled graph is one node to autograd. What flows to such a feature inside it is never seen at
the feature, so `retain_grad`, a hook or `autograd.grad` would get only a part, without a word.
"""

import traceback
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule, Node

from tightfit import _torch

_ENGINES = ("torch.", "deepspeed.", __name__)
"""Their hooks only learn that a backward has begun."""
_ASKING = (torch.autograd.grad.__code__, torch.autograd.backward.__code__)


def guarding_features(graph: GraphModule) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Reads Dynamo's graph, and gives a wrapper for what it is compiled to."""
    results: Any = graph.graph.output_node().args[0]
    flowing = {i: node for i, node in enumerate(results) if _carries_gradient(node)}
    feeds: dict[Node, set[int]] = {}
    for node in filter(_carries_gradient, graph.graph.nodes) if len(flowing) > 1 else ():
        feeds[node] = set().union(*(feeds.get(source, ()) for source in node.all_input_nodes))
        feeds[node] |= {i for i, result in flowing.items() if result in node.all_input_nodes}
    pairs = [(i, j) for j, node in flowing.items() for i in feeds.get(node, ())]
    pairs = [(i, j) for i, j in pairs if flowing[i].op != "placeholder"]

    def guarded(compiled: Callable[..., Any], *inputs: Any) -> Any:
        outputs = compiled(*inputs)
        found = [(i, j) for i, j in pairs if outputs[i].grad_fn and outputs[j].grad_fn]
        found = [(i, j) for i, j in found if outputs[i] is not outputs[j]]
        edges = {j: _torch.edge_of(outputs[j]) for _, j in found}
        features = {i: _Feature({edges[j] for k, j in found if k == i}) for i in dict(found)}
        for i, feature in features.items():
            feature.watch(outputs[i])
        for j in edges:
            outputs[j].register_hook(_Dependent([features[i] for i, k in found if k == j]))
        return outputs

    return lambda compiled: partial(guarded, compiled) if pairs else compiled


class _Feature:
    """It is a hook on the feature, and holds neither that nor any autograd node."""

    __torch_unserializable__ = True  # Or saving the tensor would warn of it.

    def __init__(self, dependents: set[tuple[int, int]]) -> None:
        self._dependents = dependents

    def watch(self, tensor: torch.Tensor) -> None:
        tensor.register_hook(self)
        self._tensor, self._hooks = weakref.ref(tensor), weakref.ref(_torch.user_hooks(tensor))

    def __call__(self, _: object) -> None:
        tensor = self._tensor()
        for roots, inputs in _running_backwards() if tensor is not None else ():
            if any(each is tensor for each in inputs) and self._dependents & _edges_behind(roots):
                _refuse("torch.autograd.grad")

    def check_unobserved(self) -> None:
        if getattr(self._tensor(), "retains_grad", False):
            _refuse("retain_grad")
        hooks = (getattr(hook, "func", hook) for hook in (self._hooks() or {}).values())
        if any(not str(getattr(hook, "__module__", "")).startswith(_ENGINES) for hook in hooks):
            _refuse("A hook")


class _Dependent:
    """A hook on an output that is computed from features."""

    __torch_unserializable__ = True

    def __init__(self, features: list[_Feature]) -> None:
        self._features = features

    def __call__(self, gradient: torch.Tensor | None) -> None:
        for feature in self._features if gradient is not None else ():
            feature.check_unobserved()


def _carries_gradient(node: object) -> bool:
    value = node.meta.get("example_value") if isinstance(node, Node) else None
    values = value if isinstance(value, tuple | list) else [value]
    return any(isinstance(each, torch.Tensor) and each.requires_grad for each in values)


def _running_backwards() -> Iterator[tuple[list[Any], list[Any]]]:
    """The roots and `inputs` of each. The engine tells neither, and may run on another thread."""
    for top in _torch.thread_frames():
        for frame, _ in traceback.walk_stack(top):
            if frame.f_code in _ASKING:
                given = frame.f_locals
                roots = given["outputs" if frame.f_code is _ASKING[0] else "tensors"]
                yield _torch.tree_leaves(roots), _torch.tree_leaves(given["inputs"])


def _edges_behind(roots: list[Any]) -> set[tuple[int, int]]:
    pending = [(getattr(root, "grad_fn", None), root.output_nr) for root in roots]
    seen = set()
    for node, _ in pending:
        if node is not None and node not in seen:
            seen.add(node)
            pending += node.next_functions
    return {(_torch.node_id(node), number) for node, number in pending if node is not None}


def _refuse(what: str) -> None:
    raise RuntimeError(
        f"{what} would see only a part of this intermediate tensor's gradient, because the "
        "compiled graph that returned it also computes another output from it. Put "
        "torch._dynamo.graph_break() just after the line that makes the tensor."
    )
