"""Refuses the gradient of a returned feature from which the graph also computes another output.

A compiled graph is one node to autograd. What flows to such a feature inside it is never seen at
the feature, so `retain_grad`, a hook or `autograd.grad` would get only a part, without a word.
"""

import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule

from tightfit_adapters import _torch
from tightfit_graph import feeding

_ENGINES = ("torch.", "deepspeed.", "tightfit_step.", __name__)
"""The modules whose hooks only learn that a backward has begun."""
_ASKING = (torch.autograd.grad.__code__, torch.autograd.backward.__code__)


def guarding_features(graph: GraphModule) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Reads Dynamo's graph, and returns a wrapper for what it is compiled to."""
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


def guard(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Watches the first of each pair, whose gradient lacks the part that comes from the second."""
    features: dict[torch.Tensor, _Feature] = {}
    for tensor, dependent in pairs:
        if tensor.grad_fn and dependent.grad_fn and tensor is not dependent:
            if tensor not in features:
                features[tensor] = _Feature(tensor)
            features[tensor].dependents.add(_torch.edge_of(dependent.grad_fn, dependent.output_nr))
            dependent.register_hook(_Dependent(features[tensor]))


class _Feature:
    """A hook on a feature, which holds neither the feature nor any autograd node."""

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


def _running_backwards() -> Iterator[tuple[list[Any], list[Any]]]:
    """Yields each running backward's roots and `inputs`, which only its caller's frame tells."""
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
    return {_torch.edge_of(node, number) for node, number in pending if node is not None}


def _refuse(what: str) -> None:
    raise RuntimeError(
        f"{what} would see only a part of this intermediate tensor's gradient, because the "
        "compiled graph that returned it also computes another output from it. Put "
        "torch._dynamo.graph_break() just after the line that makes the tensor."
    )
