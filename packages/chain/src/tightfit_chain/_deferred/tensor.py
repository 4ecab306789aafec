"""The tensor that stands for a recorded op's result until its values are needed."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from tightfit_chain import _torch
from tightfit_chain._deferred.calls import QUERIES, name_of
from tightfit_chain._deferred.program import Value, ancestors, is_real, program_for


class Deferred(torch.Tensor):
    """A tensor with no memory. When it is resolved, the same object becomes the real tensor."""

    value: Value
    resolve: Callable[[Sequence[Value]], None]

    @staticmethod
    def of(value: Value, resolve: Callable[[Sequence[Value]], None]) -> "Deferred":
        if value.form.requires_grad:
            given = [each for each in ancestors([value], is_real) if is_real(each)]
            trained = {id(x.real): x.real for x in given if x.real.requires_grad}
            made: Deferred = _Unseen.apply(value, given, *trained.values())
        else:
            made = _torch.without_memory(Deferred, value.form)
        made.value, made.resolve = value, resolve
        return made

    @classmethod
    @_torch.untraced
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if name_of(func) not in QUERIES:
            args, kwargs = resolved((args, kwargs))
            if not any(isinstance(each, Deferred) for each in _torch.tree_leaves((args, kwargs))):
                return func(*args, **kwargs or {})
        with _torch.as_plain_tensors():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached only where `__torch_function__` is off. Autograd has then taken `_Unseen`."""

        def values(tensor: Deferred) -> torch.Tensor:
            with torch.no_grad():
                made: torch.Tensor = program_for([tensor.value])()[0]
            return made.detach()

        args, kwargs = _torch.tree_map_only(Deferred, values, (args, kwargs or {}))
        return func(*args, **kwargs)


def become(held: torch.Tensor, other: torch.Tensor) -> bool:
    """Makes the script's object the other tensor, with the attributes that the script has set."""
    own = {name: each for name, each in vars(held).items() if name not in ("value", "resolve")}
    if has_become := _torch.trade_places(held, other):
        vars(held).update(own)
    return has_become


def resolved(nest: Any) -> Any:
    """Returns a nest of arguments with the real tensor in the place of each deferred one."""
    for each in _torch.tree_leaves(nest):
        if isinstance(each, Deferred) and not is_real(each.value):
            each.resolve([each.value])
    if any(isinstance(each, Deferred) for each in _torch.tree_leaves(nest)):  # Kept by autograd.
        return _torch.tree_map_only(Deferred, lambda each: each.value.real, nest)
    return nest


class _Unseen(torch.autograd.Function):
    """Gives a deferred tensor the right gradient where autograd takes it unresolved.

    That happens if an autograd function's `apply` was looked up before the step, and so is not
    intercepted. The ops then run again in backward.
    """

    @staticmethod
    def forward(ctx: Any, value: Value, given: list[Value], *trained: torch.Tensor) -> Any:
        ctx.recorded = value, set(given), trained
        return _torch.without_memory(Deferred, value.form)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        value, given, trained = ctx.recorded
        leaves = {id(each): each.detach().requires_grad_() for each in trained}
        program = program_for([value], given.__contains__)
        rows, weights = (
            [leaves.get(id(x), x) for x in xs] for xs in (program.rows, program.weights)
        )
        with torch.enable_grad(), _torch.without_autocast():
            made = replace(program, rows=rows, weights=weights)()
        return (
            None,
            None,
            *torch.autograd.grad(made, [*leaves.values()], gradients, allow_unused=True),
        )
