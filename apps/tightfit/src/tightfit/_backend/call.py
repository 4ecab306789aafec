"""Marks each call of a compiled function out as one step of its backend."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from tightfit import _torch
from tightfit._backend.backend import Backend
from tightfit._backend.evaluation import check_evaluation
from tightfit._backend.max_sizes import declare, declare_for_trainer
from tightfit._backend.router import Router
from tightfit._spec.model import SpecError
from tightfit_adapters import BUDGETED, Adapters
from tightfit_remat import BudgetError, ScheduleError
from tightfit_step import with_planned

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
    route: Callable[[_Call, _Call], Router],
) -> _Call:
    """Returns a function that runs `function` as one step. `compile_for` compiles it for a backend.

    `model` is the user's own module or function, whose signature names the arguments. `route` is
    given the function and its compiled form, and returns what runs each call.
    """
    original = model.forward if isinstance(model, torch.nn.Module) else model
    compile_for = functools.cache(compile_for)
    own = latest = compile_for(owner)
    run = route(function, own).run
    remat, is_checked = owner.spec.remat, False
    has_budget, max_sizes = remat.limit is not None, remat.max_sizes

    def own_step(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        nonlocal is_checked
        is_training, largest = torch.is_grad_enabled(), None
        coming = adapters.coming(kwargs) if has_budget and is_training else None
        if coming:
            owner.tracker.expect(coming.optimizer)
        if max_sizes and is_training and not owner.tracker.has_stepped:
            largest = declare(max_sizes, original, args, kwargs)
        elif coming and coming.longest and not max_sizes:
            largest = declare_for_trainer(coming.longest, kwargs)
        adapters.before_call(kwargs, is_planned=has_budget and is_training)
        result = _with_remedies(owner, functools.partial(run, args, kwargs, largest))
        if coming:
            if coming.evaluation:
                check_evaluation(owner, coming.evaluation)
            adapters.checked()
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


def _with_remedies(owner: Backend, call: Callable[[], Any]) -> Any:
    """Makes the call. A refusal comes out bare, with the remedies that the chain can plan."""
    job, refusal = owner.chain.job, None
    BUDGETED.set(owner if owner.spec.remat.limit is not None else None)
    try:
        return call()
    except _torch.BackendCompilerFailed as failure:
        if not isinstance(failure.inner_exception, _OURS):
            raise
        refusal = failure.inner_exception.with_traceback(None)
    except BudgetError as error:
        refusal = error
    finally:
        BUDGETED.set(None)
        refused, job.refused = job.refused, None
    try:
        if refused and isinstance(refusal, BudgetError):
            raise with_planned(refusal, refused.fitting(owner.tracker.figures()))
        raise refusal
    finally:
        del refusal  # Or the error and this frame are a cycle, which holds the step's tensors.
