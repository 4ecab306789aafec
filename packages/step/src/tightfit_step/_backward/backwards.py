"""Knows the script's own call of `backward()`, within which inner backwards may run."""

import functools
import sys
import threading
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Protocol

import torch

from tightfit_step import _torch
from tightfit_step._patches import install_patch, replace_attribute, users_of

_RUNNING: dict[int, "Backward"] = {}
"""The running backwards, by the thread that made the call."""


@dataclass(eq=False)
class Backward:
    roots: Collection[Any]
    caller: FrameType
    keeps_graph: bool = False
    returned: int = 0
    """The bytes of the gradients that `autograd.grad` returns for leaves that have a `.grad`."""
    inputs: Collection[Any] = ()
    """The tensors that it is confined to, if it was given any."""
    at_end: ExitStack = field(default_factory=ExitStack)
    """What must be done before the call returns or raises."""
    is_scaled: bool = False
    """True if its loss came from a `GradScaler`."""

    def read_after_gradient(self, parameters: Collection[torch.Tensor]) -> list[torch.Tensor]:
        """Returns the parameters that autograd still reads when their gradient is complete.

        It does so if the forward read them earlier through `detach()` or another alias. Autograd
        runs its nodes from the last made to the first.
        """
        first_saved: dict[object, int] = {}
        first_used: dict[torch.Tensor, int] = {}
        nodes = (getattr(root, "grad_fn", getattr(root, "node", None)) for root in self.roots)
        pending = list(seen := set(filter(None, nodes)))
        for node in pending:
            number = _torch.node_id(node)
            for storage in _torch.storages(_torch.saved_tensors(node)):
                first_saved[storage] = min(number, first_saved.get(storage, number))
            for parent, _ in node.next_functions:
                if hasattr(parent, "variable"):
                    leaf = parent.variable
                    first_used[leaf] = min(number, first_used.get(leaf, number))
                elif parent is not None and parent not in seen:
                    seen.add(parent)
                    pending.append(parent)
        return [
            each
            for each in parameters
            for storage in _torch.storages([each])
            if first_saved.get(storage, torch.inf) < first_used.get(each, torch.inf)
        ]


class Observer(Protocol):
    def before_backward(self, backward: Backward) -> None:
        """Sees a backward before it starts, and may raise."""


def observe_backwards(observer: Observer) -> None:
    """Shows the observer each backward that the script starts, until it is released."""
    replace_attribute(observer, *_torch.ENGINE, _noting)
    install_patch(observe_backwards, observer, lambda: lambda: None, at_any_time=True)


def running_backward() -> Backward | None:
    """Returns the backward that this code runs in, which on a card has a thread of its own."""
    return _RUNNING.get(threading.get_ident()) or next(reversed([*_RUNNING.values()]), None)


def watch_backwards(user: object) -> None:
    replace_attribute(user, *_torch.ENGINE, _noting)
    replace_attribute(user, torch.amp.GradScaler, "scale", _marking)


def _noting(run: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(run)
    @_torch.skipped
    def noted(roots: Collection[Any], *args: Any, **kwargs: Any) -> Any:
        if _torch.in_backward():
            return run(roots, *args, **kwargs)
        asked = (each for each in _torch.returned_inputs(args, kwargs) if each.is_leaf)
        returned = sum(_torch.local_bytes(each) for each in asked if each.grad is not None)
        keeps_graph, inputs = _torch.is_asked_to_keep(args, kwargs), _torch.given_inputs(args)
        backward = Backward(roots, sys._getframe(1), keeps_graph, returned, inputs)
        _RUNNING[threading.get_ident()] = backward
        try:
            with backward.at_end:
                _announce(backward)
                return run(roots, *args, **kwargs)
        finally:
            del _RUNNING[threading.get_ident()]

    return noted


@_torch.untraced
def _announce(backward: Backward) -> None:
    for observer in () if _torch.is_compiling() else users_of(observe_backwards):
        observer.before_backward(backward)


def _marking(scale: Callable[..., Any]) -> Callable[..., Any]:
    def mark(_: object) -> None:
        if backward := running_backward():
            backward.is_scaled = True

    @functools.wraps(scale)
    def marked(scaler: Any, outputs: Any) -> Any:
        scaled = scale(scaler, outputs)
        for loss in _torch.plain_tensors(scaled) if scaler.is_enabled() else ():
            if loss.requires_grad:
                loss.register_hook(mark)
        return scaled

    return marked
