"""Marks each call of a compiled function out as one step of its backend."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch

from tightfit import _torch
from tightfit._backend.backend import Backend
from tightfit._backend.max_sizes import declare
from tightfit._spec.model import SpecError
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
        return (latest if outer else own_step)(*args, **kwargs)

    setattr(step, OWNER, owner)
    return _torch.untraced(step)


def _marked(compiled: _Call, owner: Backend, original: _Call) -> _Call:
    remat = owner.spec.remat
    stay_compiled = _torch.never_eager(_COMPILATIONS) if remat.budget else None

    def step(*args: Any, **kwargs: Any) -> Any:
        is_training, largest = torch.is_grad_enabled(), None
        if remat.max_sizes and is_training and not owner.ledger.latest.calls:
            largest = declare(remat.max_sizes, original, args, kwargs)
        undo = stay_compiled() if stay_compiled else None
        _BUDGETED.set(owner if remat.budget else None)
        try:
            result = owner.tracker.run(compiled, args, kwargs, largest)
            if is_training:
                owner.check_spec_was_used(bool(largest))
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
            if undo:
                undo()
        return result

    return step
