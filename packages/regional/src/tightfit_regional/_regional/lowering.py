"""Sends one piece of an undecomposed graph through Inductor."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from tightfit_regional import _torch
from tightfit_regional._compiler import Boxed, Role
from tightfit_regional._nodes import leaves

_aten = torch.ops.aten


def lower(piece: GraphModule, configs: Mapping[str, Any], role: Role) -> Boxed:
    """Inductor's decompositions are applied only now, so that unmarked ops keep eager's kernels."""
    nodes = list(piece.graph.nodes)
    strides = [node.meta["val"].stride() for node in leaves(nodes[-1].args)]
    for node in nodes:
        # A decomposed op may lay its result out differently, and then `view` would refuse it.
        if node.target in (_aten.view.default, _aten._unsafe_view.default):
            node.target = _aten.reshape.default
    piece.recompile()

    values = [leaf for node in nodes for leaf in leaves(node.meta.get("val"))]
    with _torch.region_scope(values, configs) as fake_mode:
        with fake_mode:
            inputs = [_fresh(n.meta["val"], fake_mode) for n in nodes if n.op == "placeholder"]
            decomposed = make_fx(piece, _torch.inductor_decompositions())(*inputs)
        decomposed.graph.eliminate_dead_code()
        decomposed.recompile()
        return _torch.compile_region(decomposed, inputs, strides, role == "backward")


def _fresh(value: Any, fake_mode: Any) -> Any:
    """Copies of a node share one fake tensor, and tracing would take them for one input."""
    if not isinstance(value, torch.Tensor):
        return value
    if not hasattr(value, "fake_mode"):
        value = fake_mode.from_tensor(value, static_shapes=True)
    return value.detach()
