"""Marks each call of a compiled function out as one step of its backend."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from tightfit import _torch
from tightfit._backend.backend import Backend
from tightfit._backend.max_sizes import declare, declare_for_trainer
from tightfit._backend.router import Router
from tightfit._spec.model import SpecError
from tightfit_adapters import BUDGETED, Adapters
from tightfit_remat import BudgetError, ScheduleError

OWNER = "tightfit_backend"
"""The attribute of a step that holds its backend."""

_OURS = (BudgetError, ScheduleError, SpecError)
_Call = Callable[..., Any]


def as_step(
    function: _Call,
    compile_for: Callable[[Backend], _Call],
    owner: Backend,
    model: Any,
    adapters: Adapters,
    route: Callable[[_Call, _Call], Router | None],
) -> _Call:
    """Returns a function that runs `function` as one step. `compile_for` compiles it for a backend.

    `model` is the user's own module or function, whose signature names the arguments. `route` is
    given the function and its compiled form, and returns None if it may never run as a chain.
    """
    original = model.forward if isinstance(model, torch.nn.Module) else model
    compile_for = functools.cache(compile_for)
    own = latest = compile_for(owner)
    router = route(function, own)
    run = router.run if router else functools.partial(owner.tracker.run, own)
    remat, is_checked = owner.spec.remat, False
    has_budget, max_sizes = remat.limit is not None, remat.max_sizes

    def own_step(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        nonlocal is_checked
        is_training, largest = torch.is_grad_enabled(), None
        if max_sizes and is_training and not owner.tracker.has_stepped:
            largest = declare(max_sizes, original, args, kwargs)
        elif has_budget and is_training and not owner.tracker.has_stepped:
            largest = declare_for_trainer(adapters, kwargs)
        adapters.before_call(kwargs, is_planned=has_budget and is_training)
        BUDGETED.set(owner if has_budget else None)
        try:
            result = run(args, kwargs, largest)
        except _torch.BackendCompilerFailed as failure:
            if isinstance(failure.inner_exception, _OURS):
                raise failure.inner_exception.with_traceback(None) from None
            raise
        finally:
            BUDGETED.set(None)
        if is_training:
            owner.progress.conclude(owner.summary)
        if is_training and not is_checked:
            owner.check_spec_was_used(bool(max_sizes and largest))
            is_checked = True
        return result

    @functools.wraps(latest, updated=())
    def step(*args: Any, **kwargs: Any) -> Any:
        nonlocal latest
        if _torch.in_backward():  # Checkpointing must repeat the graphs that its forward ran.
            return latest(*args, **kwargs)
        if outer := BUDGETED.get():
            adapters.before_call(kwargs, is_planned=True)
            latest = function if outer.chain.running else compile_for(outer)
            return latest(*args, **kwargs)
        latest = own
        return own_step(args, kwargs)

    setattr(step, OWNER, owner)
    return _torch.untraced(step)
