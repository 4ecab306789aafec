"""The adapters that let Dynamo trace a mixture's experts, so that they can run in tiles.

Each replaces one function while a step under a budget is traced, by one that computes the same.
"""

import pkgutil
import sys
from collections.abc import Callable
from typing import Any

import torch

from tightfit_adapters._library import Adapter, Library, is_from
from tightfit_adapters._scope import has_budget
from tightfit_adapters._transformers import TESTED
from tightfit_step import replace_attribute

_MOE = "transformers.integrations.moe"
_WRAPPER = "peft.tuners.lora.layer:ParamWrapper"
_ALIGNMENT = 16
"""The bytes of which a row of a grouped matmul's operand must be a multiple."""


class LoopedExperts(Adapter):
    """Has transformers' loop over the experts, which reads the routing, traced in grouped form."""

    library = Library(
        "transformers",
        _MOE,
        TESTED,
        (f"{_MOE}:ALL_EXPERTS_FUNCTIONS.get_interface", f"{_MOE}:grouped_mm_experts_forward"),
    )

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        interface = type(sys.modules[_MOE].ALL_EXPERTS_FUNCTIONS)
        replace_attribute(self, interface, "get_interface", _preferring_groups)

    @staticmethod
    def matches(model: object) -> bool:
        modules = model.modules() if isinstance(model, torch.nn.Module) else ()
        return any(is_from("transformers", x) and hasattr(x, "has_gate") for x in modules)


class MergedWeights(Adapter):
    """Merges LoRA into a parameter without the parametrization that peft registers in each call."""

    library = Library(
        "peft",
        "peft",
        ("0.22", "0.22"),
        (f"{_WRAPPER}.get_delta_factors", f"{_WRAPPER}.get_delta_weight parameter_name"),
    )

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        replace_attribute(self, pkgutil.resolve_name(_WRAPPER), "forward", _merging)

    @staticmethod
    def matches(model: object) -> bool:
        modules = model.modules() if isinstance(model, torch.nn.Module) else ()
        return any(is_from("peft", x) and hasattr(x, "parameter_name") for x in modules)


def _preferring_groups(theirs: Callable[..., Any]) -> Callable[..., Any]:
    moe = sys.modules[_MOE]

    def get_interface(self: Any, name: str | None, looped: Callable[..., Any]) -> Any:
        chosen = theirs(self, name, looped)
        is_ours = torch.compiler.is_compiling() and self is moe.ALL_EXPERTS_FUNCTIONS
        if not (is_ours and chosen is looped and has_budget()):
            return chosen

        def run(experts: Any, *args: Any, **kwargs: Any) -> Any:
            rows = (side * experts.down_proj.itemsize for side in experts.down_proj.shape[1:])
            is_aligned = all(row % _ALIGNMENT == 0 for row in rows)
            forward = moe.grouped_mm_experts_forward if is_aligned and not kwargs else looped
            return forward(experts, *args, **kwargs)

        return run

    return get_interface


def _merging(theirs: Callable[..., Any]) -> Callable[..., Any]:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not (torch.compiler.is_compiling() and has_budget() and _is_plain(self, kwargs)):
            return theirs(self, *args, **kwargs)
        stored, name = self.get_base_layer()._parameters, self.parameter_name
        weight = stored[name]
        stored[name] = _merged(self, weight)
        try:
            return self.base_layer(*args, **kwargs)
        finally:
            stored[name] = weight

    return forward


def _is_plain(wrapper: Any, kwargs: dict[str, Any]) -> bool:
    """True if the call only adds the active adapters to a weight of 16 bits or more."""
    weight = wrapper.get_base_layer()._parameters.get(wrapper.parameter_name)
    is_on = not (wrapper.disable_adapters or wrapper.merged or "adapter_names" in kwargs)
    return is_on and weight is not None and weight.is_floating_point() and weight.itemsize > 1


def _merged(wrapper: Any, weight: torch.Tensor) -> torch.Tensor:
    for adapter in wrapper.active_adapters:
        if adapter not in wrapper.lora_A:
            continue
        if wrapper.num_experts == 1:
            weight = weight + wrapper.get_delta_weight(adapter)
            continue
        left, right, scaling = wrapper.get_delta_factors(adapter)
        with torch.autocast(weight.device.type, enabled=False):
            weight = torch.baddbmm(weight, left, right, alpha=scaling)
    return weight
