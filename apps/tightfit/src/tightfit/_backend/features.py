"""Refuses the gradient of a returned feature from which the graph also computes another output.

A compiled graph is one node to autograd. What flows to such a feature inside it is never seen at
the feature, so `retain_grad`, a hook or `autograd.grad` would get only a part, without a word.
"""

import traceback
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule, Node

from tightfit import _torch
from tightfit._backend.writes import storages_of, tensors_of, written_by

_ENGINES = ("torch.", "deepspeed.", __name__)
"""Their hooks only learn that a backward has begun."""
_ASKING = (torch.autograd.grad.__code__, torch.autograd.backward.__code__)


def guarding_features(graph: GraphModule) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Reads Dynamo's graph, and gives a wrapper for what it is compiled to."""
    pairs = feeding(graph)

    def guarded(compiled: Callable[..., Any], *inputs: Any) -> Any:
        outputs = compiled(*inputs)
        values = [*outputs, *inputs]
        # The history of what is written into a view goes to its base.
        guard(
            (values[i], values[j] if j < len(outputs) else _torch.base_of(values[j]))
            for i, j in pairs
        )
        return outputs

    return lambda compiled: partial(guarded, compiled) if pairs else compiled


def feeding(graph: GraphModule) -> list[tuple[int, int]]:
    """Each feature with each value that is computed from it, of those that the caller can reach.

    They are given as positions in the graph's outputs followed by its inputs.
    """
    results: Any = graph.graph.output_node().args[0]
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


def guard(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Watches the first of each pair, whose gradient lacks the part that comes from the second."""
    features: dict[torch.Tensor, _Feature] = {}
    for tensor, dependent in pairs:
        if tensor.grad_fn and dependent.grad_fn and tensor is not dependent:
            if tensor not in features:
                features[tensor] = _Feature(tensor)
            features[tensor].dependents.add(_torch.edge_of(dependent))
            dependent.register_hook(_Dependent(features[tensor]))


class _Feature:
    """It is a hook on the feature, and holds neither that nor any autograd node."""

    __torch_unserializable__ = True  # Or saving the tensor would warn of it.

    def __init__(self, tensor: torch.Tensor) -> None:
        self.dependents = set[tuple[int, int]]()
        tensor.register_hook(self)
        self._tensor, self._hooks = weakref.ref(tensor), weakref.ref(_torch.user_hooks(tensor))

    def __call__(self, _: object) -> None:
        tensor = self._tensor()
        for roots, inputs in _running_backwards() if tensor is not None else ():
            if any(each is tensor for each in inputs) and self.dependents & _edges_behind(roots):
                _refuse("torch.autograd.grad")

    def check_unobserved(self) -> None:
        if getattr(self._tensor(), "retains_grad", False):
            _refuse("retain_grad")
        hooks = (getattr(hook, "func", hook) for hook in (self._hooks() or {}).values())
        if any(not str(getattr(hook, "__module__", "")).startswith(_ENGINES) for hook in hooks):
            _refuse("A hook")


class _Dependent:
    """A hook on an output that is computed from a feature."""

    __torch_unserializable__ = True

    def __init__(self, feature: _Feature) -> None:
        self._feature = feature

    def __call__(self, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            self._feature.check_unobserved()


def _carries_gradient(node: object) -> bool:
    return isinstance(node, Node) and any(each.requires_grad for each in tensors_of(node))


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
