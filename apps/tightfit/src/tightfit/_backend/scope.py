"""Whose budget is in force."""

from contextvars import ContextVar
from typing import Any

BUDGETED: ContextVar[Any] = ContextVar("tightfit_budgeted", default=None)
"""That backend, or None. A step inside its step is a part of that."""
