"""Checks the user's Inductor settings, and chooses those that a memory budget needs."""

import difflib
import reprlib
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Graph

from tightfit_regional import _torch
from tightfit_regional._errors import SettingsError

_UNTIMED = {
    "deterministic": True,  # One configuration for each reduction.
    "triton.autotune_pointwise": False,
    "dynamic_scale_rblock": False,
    "shape_padding": False,
}
"""On CUDA Inductor decides these by benchmarks, with copies of the operands and a buffer the size
of the L2 cache. That happens at the peak of the first step, where no plan has room for it."""
_ASKS_FOR_TIMING = (
    "max_autotune",
    "max_autotune_gemm",
    "max_autotune_pointwise",
    "coordinate_descent_tuning",
    "benchmark_fusion",
    "triton.multi_kernel",
)


def untimed(graph: Graph, given: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the settings that stop Inductor from timing kernels, unless the user asks it to."""
    values = (node.meta.get("val") for node in graph.nodes)
    if not any(isinstance(v, torch.Tensor) and v.device.type == "cuda" for v in values):
        return {}
    asked = [key for key in _ASKS_FOR_TIMING if given.get(key, _torch.inductor_setting(key))]
    asked += [key for key, value in _UNTIMED.items() if given.get(key, value) != value]
    if not asked:
        return _UNTIMED
    warnings.warn(
        f"Inductor's setting {asked[0]} makes it time kernels on the card, in memory that no plan "
        "counts. A step that compiles may exceed the budget. Turn it off, or leave room for that.",
        stacklevel=1,
    )
    return {}


def as_traced(graph: Graph) -> Mapping[str, Any]:
    """Returns the settings that keep the traced strides, if `graph` offloads a tensor.

    With other strides the tensor would be copied first, and so be held twice.
    """
    sends = any(str(node.target).startswith("tightfit.send") for node in graph.nodes)
    return {"layout_optimization": False, "comprehensive_padding": False} if sends else {}


def needs_whole_graphs(given: Mapping[str, Any]) -> bool:
    """True if a setting, such as one that generates library calls too, rules out pieces."""
    keys = "max_autotune", "max_autotune_gemm", "cpp_wrapper", "freezing", "triton.cudagraphs"
    return any(given.get(key, _torch.inductor_setting(key)) for key in keys)


def check_keys(configs: Mapping[str, Any], owner: object) -> None:
    if not isinstance(configs, Mapping):
        raise SettingsError(
            f"The inductor_configs of {owner} are {reprlib.repr(configs)}, but must map "
            "settings to values, as in {'max_autotune': True}."
        )
    unknown = [key for key in configs if key not in _torch.inductor_settings()]
    if unknown:
        known = _torch.inductor_settings()
        near = [
            match for key in unknown[:3] for match in difflib.get_close_matches(str(key), known)
        ]
        hint = f" Did you mean {' or '.join(map(repr, near))}?" if near else ""
        named = " or ".join(repr(str(key)[:100]) for key in unknown[:3])
        raise SettingsError(
            f"Inductor has no setting {named}, given in the "
            f"inductor_configs of {owner}.{hint} Use the names of torch._inductor.config."
        )
