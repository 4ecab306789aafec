"""Updates each parameter, and drops its gradient, as soon as autograd has it."""

import math
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from tightfit_step import _torch
from tightfit_step._backward.backwards import (
    Backward,
    running_backward,
    watch_backwards,
)
from tightfit_step._backward.in_backward.interval import Interval, refusal, watch_attributes
from tightfit_step._backward.in_backward.loop import TrainingLoop
from tightfit_step._backward.in_backward.updates import Updates, parameters_of, updates_each_alone
from tightfit_step._patches import release_patches, replace_attribute

_OWNER = "_tightfit_in_backward"
"""The attribute by which a parameter holds its `InBackward`. A hook would hold it for ever."""
_STORED, _BEFORE_STEP = "register_post_accumulate_grad_hook", "register_step_pre_hook"


def step_in_backward(optimizer: Optimizer, loop: TrainingLoop | None = None) -> "InBackward":
    """From now on `backward()` updates the optimizer's parameters, and leaves no `.grad`.

    The weights are those of the plain loop. What would make them differ, such as clipping before
    `step()`, raises. To undo it, call `remove()` on the result, or use that in a `with` block.
    """
    optimizer = unwrapped(optimizer, "step_in_backward")
    owners = set(filter(None, map(_holder_of, parameters_of(optimizer))))
    if any(owner.optimizer is not optimizer for owner in owners):
        raise ValueError(
            f"A parameter of this {type(optimizer).__name__} is already updated in backward by "
            "another optimizer. Call remove() on what step_in_backward returned for that one."
        )
    if not (owners or updates_each_alone(optimizer)):
        raise ValueError(
            "step_in_backward needs an optimizer that updates each parameter alone, and passes "
            f"over those with no gradient. {type(optimizer).__name__} uses them all together. "
            "Call its step() as usual."
        )
    return owners.pop() if owners else InBackward(optimizer, loop or TrainingLoop())


def owner_of(parameter: torch.Tensor) -> "InBackward | None":
    """Returns what updates the parameter as soon as its gradient is made, if anything does."""
    owner = _holder_of(parameter)
    return owner if owner and parameter not in owner.waiting else None


def _holder_of(target: torch.Tensor | Optimizer) -> "InBackward | None":
    owner = getattr(target, _OWNER, None)
    return owner if isinstance(owner, InBackward) else None


def unwrapped(optimizer: object, receiver: str) -> Optimizer:
    """Returns the optimizer without the wrappers that training libraries put around it."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = inner
    if not isinstance(optimizer, Optimizer):
        kind = optimizer.__name__ if isinstance(optimizer, type) else type(optimizer).__name__
        raise TypeError(
            f"{receiver} takes a torch.optim.Optimizer that has been built, but got "
            f"{'the class' if isinstance(optimizer, type) else 'a'} {kind}. Pass, for example, "
            "torch.optim.AdamW(model.parameters())."
        )
    return optimizer


@dataclass
class _Pass:
    """One backward, as one optimizer sees it."""

    is_finite: bool
    """False for a NaN or inf gradient. The script is likely to skip that step, so none is made."""
    keeps_norms: bool
    held: list[torch.Tensor]
    """The parameters that may have a gradient while another is updated."""
    done: set[torch.Tensor] = field(default_factory=set)


class InBackward:
    """The hooks that update one optimizer's parameters in backward, until `remove` is called."""

    def __init__(self, optimizer: Optimizer, loop: TrainingLoop) -> None:
        self.optimizer, self._loop = optimizer, loop
        self.waiting: set[torch.Tensor] = set()
        """The parameters that are updated when backward ends, as it may read them until then."""
        self._groups: dict[torch.Tensor, int] = {}
        self._hooks: dict[torch.Tensor | Optimizer, RemovableHandle] = {}
        watch_backwards(self)
        replace_attribute(self, Optimizer, _BEFORE_STEP, _ahead_of_ours)
        self._after = optimizer.register_step_post_hook(self._after_step)
        self._interval, self._updates = Interval(optimizer, loop), Updates(optimizer)
        self._pass: _Pass | None = None
        self.lock = threading.RLock()  # Autograd has a thread for each device.
        self.hook_last(optimizer)
        self._adopt()

    def remove(self) -> None:
        """Makes the optimizer and its parameters behave as usual again."""
        if skipped := self._undo():
            raise skipped

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if error:
            self._undo()
        else:
            self.remove()

    def __reduce__(self) -> Any:
        return _torch.SAVED_AS_NOTHING

    def hook_last(self, target: torch.Tensor | Optimizer) -> None:
        """Hooks a parameter's gradient or the optimizer's step, behind the script's own hooks.

        Those must see the gradient before the update, and must be watched before the step.
        """
        if earlier := self._hooks.get(target):
            earlier.remove()
        vars(target).pop(_OWNER, None)  # Or this hook would count as the script's.
        if isinstance(target, Optimizer):
            self._hooks[target] = target.register_step_pre_hook(self._before_step)
        else:
            self._hooks[target] = target.register_post_accumulate_grad_hook(_on_gradient)
        setattr(target, _OWNER, self)

    def _undo(self) -> RuntimeError | None:
        for handle in (self._after, *self._hooks.values()):
            handle.remove()
        for target in self._hooks:
            delattr(target, _OWNER)
        self._hooks = {}
        release_patches(self)
        return self._interval.end()

    def _adopt(self) -> None:
        """Hooks every parameter anew, since groups may be added, and weights unfrozen or tied."""
        groups = enumerate(self.optimizer.param_groups)
        self._groups = {each: index for index, group in groups for each in group["params"]}
        storages = {each: _torch.storages([each]) for each in self._groups}
        users = Counter(storage for own in storages.values() for storage in own)
        self.waiting |= {each for each, own in storages.items() if any(users[x] > 1 for x in own)}
        for parameter in self._groups:
            if parameter.requires_grad and parameter not in self._hooks:
                watch_attributes(self, type(parameter))
                replace_attribute(self, type(parameter), _STORED, _ahead_of_ours)
                self.hook_last(parameter)

    def on_gradient(self, parameter: torch.Tensor) -> None:
        if self._pass and parameter in self._pass.done:
            raise refusal(
                "A parameter got a second gradient in one backward(), when step_in_backward had "
                "used the first. Inner backwards do that, as in a layer that is tiled by hand, or "
                "in one that is called twice under reentrant checkpointing",
                "Use a checkpoint with use_reentrant=False",
            )
        if parameter.grad is None or not (backward := running_backward()):
            return
        now = self._pass = self._pass or self._begin(backward, parameter)
        if parameter in self._groups and parameter not in self.waiting:
            self._update([parameter], now)

    def _begin(self, backward: Backward, first: torch.Tensor) -> _Pass:
        """Makes the checks that come before any weight changes."""
        if conflict := _conflict(backward, first, self._loop):
            first.grad = None
            raise refusal(f"{conflict[0]}. No parameter has changed", conflict[1])
        self._interval.look_for_changes()
        self._adopt()
        self.waiting.update(backward.read_after_gradient(self._groups))
        held = [each for each in self._groups if each in self.waiting or each.grad is not None]
        self._updates = Updates(self.optimizer)
        backward.at_end.push(self._end)
        return _Pass(_is_finite(first.grad), self._loop.logs_norm(backward.caller), held)

    def _update(self, parameters: list[torch.Tensor], now: _Pass) -> None:
        now.done.update(parameters)
        if now.is_finite:
            with self._interval.updating(parameters, now.keeps_norms):
                self._updates.run({each: self._groups[each] for each in parameters}, now.held)
        else:
            self._interval.drop(parameters)

    @_torch.untraced
    def _end(self, error: object, *_: object) -> None:
        now, self._pass = self._pass, None
        if now and not error and (rest := [x for x in self._groups if x.grad is not None]):
            self._update(rest, now)
        self._updates.count()
        self._interval.after_backward()
        _torch.note_stepped(self.optimizer)

    @_torch.untraced
    def _before_step(self, _: Optimizer, args: Any, kwargs: Any) -> Any:
        """Ends the interval. With a closure, it ends again when the closure returns."""
        self._interval.step()

        def checked(closure: Any) -> Any:
            def run() -> Any:
                loss = closure()
                self._interval.step()
                return loss

            return run if callable(closure) else closure

        if "closure" in kwargs:
            return args, kwargs | {"closure": checked(kwargs["closure"])}
        return (args[0], *map(checked, args[1:2]), *args[2:]), kwargs

    def _after_step(self, *_: object) -> None:
        self._updates.count()
        self._updates = Updates(self.optimizer)


@_torch.untraced
def _on_gradient(parameter: torch.Tensor) -> None:
    if owner := _holder_of(parameter):
        with owner.lock:
            owner.on_gradient(parameter)


def _ahead_of_ours(register: Callable[..., RemovableHandle]) -> Callable[..., RemovableHandle]:
    def registered(target: torch.Tensor | Optimizer, hook: object) -> RemovableHandle:
        handle = register(target, hook)
        if owner := _holder_of(target):
            owner.hook_last(target)
        return handle

    return registered


def _conflict(
    backward: Backward, parameter: torch.Tensor, loop: TrainingLoop
) -> tuple[str, str] | None:
    """Returns why this backward can make no update, and the remedy, or None if it can."""
    if backward.is_scaled:
        cause = "This loss was scaled by a GradScaler, which must see all the gradients first"
        return cause, "Train in bfloat16"
    if _torch.is_replicated(parameter):
        cause = "This rank's parameters would be updated before DDP has averaged their gradients"
        return cause, "Shard the model with fully_shard"
    return next(iter(loop.conflicts(backward.caller)), None)


def _is_finite(gradient: torch.Tensor | None) -> bool:
    """True if the gradient is finite, or its values cannot be read."""
    parts = [x for x in _torch.dense_parts([gradient]) if x.numel() and _torch.is_readable(x)]
    return all(math.isfinite(torch.linalg.vector_norm(x.detach(), math.inf)) for x in parts)
