"""Every private torch name that this package uses."""

from typing import Any

import sympy
import torch
from torch._inductor import config as inductor_config
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch.fx import Graph, GraphModule
from torch.fx._lazy_graph_module import _make_graph_module
from torch.fx.experimental.symbolic_shapes import StrictMinMaxConstraint

__all__ = ["cache_dir"]


def module(root: GraphModule, graph: Graph) -> GraphModule:
    """Returns `graph` with the attributes that it reads from `root`. Its code is written lazily."""
    made: GraphModule = _make_graph_module(root, graph)
    return made


def caches_disabled() -> bool:
    return bool(inductor_config.force_disable_caches)


def inductor_settings() -> str:
    settings = inductor_config.get_config_copy()
    return repr({key: value for key, value in settings.items() if not callable(value)})


def shape_env(graph: GraphModule) -> Any:
    """Returns the graph's `ShapeEnv`, or None if it has no tensor."""
    values = (node.meta.get("val") for node in graph.graph.nodes)
    modes = (value.fake_mode for value in values if hasattr(value, "fake_mode"))
    return next((mode.shape_env for mode in modes), None)


def guard_range(env: Any, name: str, low: int, high: int) -> None:
    symbol = next(symbol for symbol in env.var_to_range if symbol.name == name)
    env.evaluate_expr(sympy.Le(symbol, high))
    env.evaluate_expr(sympy.Ge(symbol, low))


def declared_symbols(env: Any) -> set[str]:
    """Returns the sizes with a range from `mark_dynamic`, which no guard may narrow."""
    found: set[str] = vars(env).setdefault("tightfit_declared", set())  # Dynamo forgets them.
    for tracked in env.tracked_fakes or ():
        constraints = getattr(tracked.symbolic_context, "constraint_sizes", None) or ()
        for side, constraint in zip(getattr(tracked.fake, "shape", ()), constraints, strict=False):
            if isinstance(constraint, StrictMinMaxConstraint) and isinstance(side, torch.SymInt):
                found.add(str(side.node.expr))
    return found
