"""A torch.compile backend that trains inside a memory budget."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tightfit._api import apply, backend, compile, remove, report
    from tightfit._partitioner import partitioner
    from tightfit._presets import memory_efficient_fusion
    from tightfit._spec import PipelineSpec, SpecError
    from tightfit_remat import BudgetError, ScheduleError
    from tightfit_step import step_in_backward

__all__ = [
    "BudgetError",
    "PipelineSpec",
    "ScheduleError",
    "SpecError",
    "apply",
    "backend",
    "compile",
    "memory_efficient_fusion",
    "partitioner",
    "remove",
    "report",
    "step_in_backward",
]

# Loaded on first use, so that reading a spec does not import torch.
_HOMES = {
    "BudgetError": "tightfit_remat",
    "PipelineSpec": "tightfit._spec",
    "ScheduleError": "tightfit_remat",
    "SpecError": "tightfit._spec",
    "memory_efficient_fusion": "tightfit._presets",
    "partitioner": "tightfit._partitioner",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'tightfit' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES.get(name, "tightfit._api")), name)


def __dir__() -> list[str]:
    return list(__all__)
