"""Tells which backend's budget the running code is under."""

from collections.abc import Collection
from contextvars import ContextVar
from typing import Any

import torch

BUDGETED: ContextVar[Any] = ContextVar("tightfit_budgeted", default=None)
"""The backend whose step is running, if it has a budget. A step inside that one is part of it."""
CHAINED: ContextVar[Collection[torch.nn.Module]] = ContextVar("tightfit_chained", default=())
"""The blocks whose checkpointing a running chain decides."""


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def has_budget() -> bool:
    """True in a step under a budget. Dynamo calls this while it traces, and keeps the answer."""
    return BUDGETED.get() is not None
