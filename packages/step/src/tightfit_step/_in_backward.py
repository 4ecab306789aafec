"""Updates each parameter, and drops its gradient, as soon as autograd has it.

The optimizer keeps its groups and its state. Each update runs its own `step` on a shallow twin
whose one group holds that one parameter.
"""

import math
from collections import OrderedDict
from collections.abc import Iterable
from functools import cache
from typing import Any, Self

import torch
from torch.optim import Optimizer

from tightfit_step import _torch

_OWNER = "_tightfit_in_backward"
"""The attribute by which a parameter holds its `InBackward`. A hook would hold it for ever."""
_UNDO = "Leave that out, or do not call step_in_backward."


def step_in_backward(optimizer: Optimizer) -> "InBackward":
    """From now on `backward()` updates the optimizer's parameters, and leaves no `.grad`.

    `remove()` on the result undoes that, and so does leaving a `with` block on it.
    """
    optimizer = unwrapped(optimizer, "step_in_backward")
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ValueError(
            "step_in_backward needs an optimizer that updates each parameter alone, and LBFGS "
            "uses them all together. Call its step() as usual."
        )
    owners = {owner_of(each) for each in parameters_of(optimizer)} - {None}
    for owner in filter(None, owners):
        if owner.optimizer is not optimizer:
            raise ValueError(
                f"A parameter of this {type(optimizer).__name__} is already updated in backward by "
                "another optimizer. Call remove() on what step_in_backward returned for that one."
            )
    _watch_torch()
    return next(filter(None, owners), None) or InBackward(optimizer)


def owner_of(parameter: torch.Tensor) -> "InBackward | None":
    owner = getattr(parameter, _OWNER, None)
    return owner if isinstance(owner, InBackward) else None


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def unwrapped(optimizer: object, taker: str) -> Optimizer:
    """Without the wrappers that accelerate and Lightning put around it."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = inner
    if not isinstance(optimizer, Optimizer):
        kind = optimizer.__name__ if isinstance(optimizer, type) else type(optimizer).__name__
        raise TypeError(
            f"{taker} takes a torch.optim.Optimizer that has been built, but got "
            f"{'the class' if isinstance(optimizer, type) else 'a'} {kind}. Pass, for example, "
            "torch.optim.AdamW(model.parameters())."
        )
    return optimizer


class InBackward:
    scaled_backward = -1
    """The latest backward that began at a gradient scaler's loss."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self._groups: dict[torch.Tensor, int] = {}
        self._handles = [optimizer.register_step_post_hook(self._after_step)]
        self._backward = -1
        self._updated: set[torch.Tensor] = set()
        self._has_accumulated = False
        self._counters: dict[int | None, dict[str, Any]] = {}
        """What the latest update changed in each group and, under None, in the optimizer."""
        self._hook_new()

    def remove(self) -> None:
        """The optimizer and its parameters behave as usual again."""
        for handle in self._handles:
            handle.remove()
        for parameter in self._groups:
            delattr(parameter, _OWNER)
        self._handles, self._groups = [], {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def __reduce__(self) -> Any:
        """A saved parameter is an ordinary one, which `torch.load` must be able to read."""
        return OrderedDict, ()

    def _hook_new(self) -> list[torch.Tensor]:
        """Groups may be added, and parameters thawed, at any time."""
        new = []
        for index, group in enumerate(self.optimizer.param_groups):
            for parameter in group["params"]:
                if parameter.requires_grad and parameter not in self._groups:
                    self._groups[parameter] = index
                    setattr(parameter, _OWNER, self)
                    self._handles.append(parameter.register_post_accumulate_grad_hook(_on_gradient))
                    new.append(parameter)
        return new

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        if (backward := _torch.backward_id()) not in (self._backward, -1):
            _check_backward(backward, parameter)
            self._backward = backward
            _torch.after_backward(self._after_backward)
        self._update(parameter)

    @_torch.untraced
    def _update(self, parameter: torch.Tensor) -> None:
        if parameter.grad is None:
            return
        optimizer, index = self.optimizer, self._groups[parameter]
        group = optimizer.param_groups[index]
        twin = _torch.twin(optimizer, [group | {"params": [parameter]}])
        before = dict(vars(twin))
        _torch.step_unhooked(twin)
        parameter.grad = None
        self._counters[index] = _changed(group, twin.param_groups[0], but="params")
        self._counters[None] = _changed(before, vars(twin), but="param_groups")
        self._has_accumulated |= parameter in self._updated
        self._updated.add(parameter)

    def _after_backward(self) -> None:
        for parameter in self._hook_new():
            self._update(parameter)
        self._count()
        _torch.note_stepped(self.optimizer)

    def _count(self) -> None:
        """An optimizer that counts its steps itself counts one for each backward."""
        for index, changes in self._counters.items():
            held = vars(self.optimizer) if index is None else self.optimizer.param_groups[index]
            held.update(changes)

    def _after_step(self, *_: object) -> None:
        self._count()
        self._updated.clear()
        if self._has_accumulated:
            self._has_accumulated = False
            raise RuntimeError(
                "Several backward passes came before this step(), and under step_in_backward each "
                f"has updated the parameters. Gradient accumulation cannot work with it. {_UNDO}"
            )


def _on_gradient(parameter: torch.Tensor) -> None:
    if owner := owner_of(parameter):
        owner._on_gradient(parameter)


def _changed(before: dict[str, Any], after: dict[str, Any], but: str) -> dict[str, Any]:
    return {k: value for k, value in after.items() if k != but and value is not before.get(k)}


def _check_backward(backward: int, parameter: torch.Tensor) -> None:
    if backward == InBackward.scaled_backward:
        raise RuntimeError(
            "This loss was scaled by a GradScaler, which must see all the gradients before any "
            "update, so step_in_backward cannot work with it. No parameter has changed. Train in "
            "bfloat16, or do not call step_in_backward."
        )
    if _torch.is_replicated(parameter):
        raise RuntimeError(
            "step_in_backward would update this rank's parameters before DDP has averaged their "
            "gradients. Shard the model with fully_shard, or do not call step_in_backward."
        )


@cache
def _watch_torch() -> None:
    """Clipping would find no gradients and do nothing, and a scaler's would be used as they are."""

    def refuse_clipping(parameters: Iterable[torch.Tensor], most: float) -> None:
        if math.isfinite(most) and any(map(owner_of, parameters)):
            raise RuntimeError(
                "Clipping by the global norm needs all the gradients at once, and under "
                f"step_in_backward they have been used, unclipped, and dropped. {_UNDO} "
                "Trainer clips unless max_grad_norm is 0."
            )

    def note_scaled(_: object) -> None:
        InBackward.scaled_backward = _torch.backward_id()

    _torch.before_clipping(refuse_clipping)
    _torch.hook_scaled_losses(note_scaled)
