"""Sends one piece of an undecomposed graph through Inductor."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from tightfit_regional import _torch
from tightfit_regional._compiler import Boxed, Role
from tightfit_regional._inductor.generated import Generated
from tightfit_regional._nodes import leaves, values_in

_aten = torch.ops.aten


def lower(piece: GraphModule, configs: Mapping[str, Any], role: Role) -> Boxed:
    """Returns `piece` compiled by Inductor, through Inductor's own caches."""
    with _decomposed(piece, configs, role) as (_, compile_graph):
        return compile_graph()


def generate(piece: GraphModule, configs: Mapping[str, Any], role: Role) -> Generated:
    """Returns the code that Inductor writes for `piece`, without building its kernels."""
    with _decomposed(piece, configs, role) as (graph, compile_graph):
        return _torch.generate(graph, compile_graph)


@contextmanager
def _decomposed(
    piece: GraphModule, configs: Mapping[str, Any], role: Role
) -> Iterator[tuple[GraphModule, Callable[[], Boxed]]]:
    """Yields `piece` after Inductor's decompositions, and a function that compiles the result.

    Decomposing here, and not while tracing, leaves the unmarked ops with eager's kernels.
    """
    nodes = list(piece.graph.nodes)
    strides = [node.meta["val"].stride() for node in leaves(nodes[-1].args)]
    for node in nodes:
        # A decomposed op may give its result other strides, which `view` could refuse.
        if node.target in (_aten.view.default, _aten._unsafe_view.default):
            node.target = _aten.reshape.default
    piece.recompile()

    with _torch.region_scope(values_in(piece.graph), configs) as fake_mode:
        with fake_mode:
            inputs = [_fresh(n.meta["val"], fake_mode) for n in nodes if n.op == "placeholder"]
            graph = make_fx(piece, _torch.inductor_decompositions())(*inputs)
        graph.graph.eliminate_dead_code()
        graph.recompile()
        yield graph, lambda: _torch.compile_region(graph, inputs, strides, role == "backward")


def _fresh(value: Any, fake_mode: Any) -> Any:
    """Returns a new fake tensor. Copies of a node share one, and would trace as a single input."""
    if not isinstance(value, torch.Tensor):
        return value
    if not hasattr(value, "fake_mode"):
        value = fake_mode.from_tensor(value, static_shapes=True)
    return value.detach()
