"""Takes over the checkpointing that transformers puts around each layer of a model.

It fixes what is recomputed whatever the budget, and often cannot be traced. The model's switch
stays on, so the model still makes no cache, and a layer that runs uncompiled is still checkpointed.
"""

import logging
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any

import torch

from tightfit import _torch
from tightfit._backend.scope import BUDGETED

_log = logging.getLogger("tightfit")
_SWITCH, _FUNCTION = "gradient_checkpointing", "_gradient_checkpointing_func"
_HOOK = "make_inputs_require_grads"


class Checkpointing:
    """A trainer turns it on after `apply`, and some turn it off and on at every step."""

    def __init__(self, model: object) -> None:
        self._model, self._has_said = model, False
        self._first_hooks: dict[torch.nn.Module, tuple[int, Any]] = {}

    def take_over(self) -> None:
        for layer in self._layers:
            theirs = layer.get(_FUNCTION)
            if layer.get(_SWITCH) and theirs and getattr(theirs, "func", 0) is not _unless_planned:
                layer[_FUNCTION] = partial(_unless_planned, theirs)
                self._say()

    def merge_hooks(self) -> None:
        """Each turning on adds one more of the same hook, and a new hook is a new compilation."""
        for embedding in self._embeddings:
            hooks = _torch.forward_hooks(embedding)
            for key, hook in list(hooks.items()):
                if getattr(hook, "__name__", "") == _HOOK:
                    first_key, first = self._first_hooks.setdefault(embedding, (key, hook))
                    if key != first_key:
                        del hooks[key]
                        hooks[first_key] = first

    @cached_property
    def _layers(self) -> list[dict[str, Any]]:
        """The attributes of each module that has the switch."""
        return [vars(module) for module in self._modules() if hasattr(module, _SWITCH)]

    @cached_property
    def _embeddings(self) -> list[torch.nn.Module]:
        modules = self._modules() if self._layers else ()
        return [module for module in modules if isinstance(module, torch.nn.Embedding)]

    def _modules(self) -> Iterable[torch.nn.Module]:
        return self._model.modules() if isinstance(self._model, torch.nn.Module) else ()

    def _say(self) -> None:
        if not self._has_said:
            self._has_said = True
            _log.warning(
                "tightfit takes over %s's gradient checkpointing, and recomputes only what the "
                "budget needs.",
                type(self._model).__name__,
            )


def _unless_planned(
    checkpoint: Callable[..., Any], layer: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if torch.compiler.is_compiling() and _has_budget():
        return layer(*args, **kwargs)
    return checkpoint(layer, *args, **kwargs)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has_budget() -> bool:
    return BUDGETED.get() is not None
