"""Whose budget is in force."""

from contextvars import ContextVar
from typing import Any

import torch

BUDGETED: ContextVar[Any] = ContextVar("tightfit_budgeted", default=None)
"""That backend, or None. A step inside its step is a part of that."""


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def has_budget() -> bool:
    return BUDGETED.get() is not None
