"""Marks each call of a compiled function out as one step of its backend."""

import functools
import sys
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch

from tightfit import _torch
from tightfit._backend import Backend
from tightfit._max_sizes import declare
from tightfit._spec import SpecError
from tightfit_remat import BudgetError, ScheduleError

OWNER = "tightfit_backend"
"""The attribute of a step that holds its backend."""

_COMPILATIONS = 64
"""How often one function may be compiled under a budget: each bucket and each new share is one."""
_BUDGETED: ContextVar[Backend | None] = ContextVar("tightfit_budgeted", default=None)
"""The backend whose budget is in force. A step inside its step is a part of that."""

_Call = Callable[..., Any]


def as_step(compile_for: Callable[[Backend], _Call], owner: Backend, original: _Call) -> _Call:
    """`original` is the user's own function, whose signature names the arguments."""
    compile_for = functools.cache(compile_for)
    latest = compile_for(owner)
    own_step = _marked(latest, owner, original)

    @functools.wraps(latest, updated=())
    def step(*args: Any, **kwargs: Any) -> Any:
        nonlocal latest
        if _torch.in_backward():  # Checkpointing must repeat the graphs that its forward ran.
            return latest(*args, **kwargs)
        outer = _BUDGETED.get()
        latest = compile_for(outer or owner)
        return (latest if outer or owner.caller else own_step)(*args, **kwargs)

    setattr(step, OWNER, owner)
    return _torch.untraced(step)


def _marked(compiled: _Call, owner: Backend, original: _Call) -> _Call:
    remat = owner.spec.remat
    stay_compiled = _torch.never_eager(_COMPILATIONS) if remat.budget else None

    def step(*args: Any, **kwargs: Any) -> Any:
        if remat.max_sizes and torch.is_grad_enabled() and not owner.ledger.latest.calls:
            owner.largest = declare(remat.max_sizes, original, args, kwargs)
        owner.caller, owner.is_training = sys._getframe(), torch.is_grad_enabled()
        owner.ledger.begin((args, kwargs))
        undo = stay_compiled() if stay_compiled else None
        _BUDGETED.set(owner if remat.budget else None)
        try:
            result = compiled(*args, **kwargs)
            owner.ledger.end(result)
            if owner.is_training:
                owner.check_patterns()
            if owner.largest and not owner.has_tried_largest:
                warnings.warn(
                    "remat.max_sizes was not checked, because the model fixes those sizes while it "
                    "is traced. Each larger batch is still planned or refused when it comes.",
                    stacklevel=4,
                )
        except _torch.BackendCompilerFailed as failure:
            if isinstance(failure.inner_exception, BudgetError | ScheduleError | SpecError):
                raise failure.inner_exception.with_traceback(None) from None
            raise
        except _torch.FailOnRecompileLimitHit as failure:
            raise RuntimeError(
                "Dynamo has reached its recompile limit, and running uncompiled would ignore the "
                "budget. Run with TORCH_LOGS=recompiles to see what keeps changing, or raise "
                f"torch._dynamo.config.recompile_limit above {_COMPILATIONS}."
            ) from failure
        finally:
            _BUDGETED.set(None)
            owner.caller = owner.largest = None
            if undo:
                undo()
        return result

    return step
