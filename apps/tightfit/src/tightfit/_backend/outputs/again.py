"""Makes a model's call again as it was made, for an output that it left out.

What the first call returned is moved to the second's graph, so that a step holds only one. If the
result is still held when its backward begins, the trained weights are copied off the device.
"""

import logging
import warnings
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch

from tightfit import _torch
from tightfit._backend.outputs.moment import Moment, copies_of, holding
from tightfit_step import spell_size

_log = logging.getLogger("tightfit")
_PLAIN = torch.Tensor | int | float | str | None
_REPEATABLE = "transformers.", "peft.", "tightfit."
"""Where the hooks come from that may run twice."""
_ROUNDING = 0.02
"""How far two plans' losses may lie apart in 16 bits."""
_REMEDY = 'Name the fields that the script reads, as in outputs=["loss", "logits"].'
_TOLD = weakref.WeakSet[torch.nn.Module]()


def can_repeat(modules: Sequence[torch.nn.Module], arguments: object) -> bool:
    """Not if the call may change an argument, run a hook of the user's, or wait for other ranks."""
    if torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1:
        return False
    if _torch.packs_saved_tensors():
        return False
    hooks = (hook for module in modules for hook in _torch.call_hooks(module))
    homes = (str(getattr(getattr(hook, "func", hook), "__module__", "")) for hook in hooks)
    is_plain = all(isinstance(each, _PLAIN) for each in _torch.tree_leaves(arguments))
    return is_plain and all(home.startswith(_REPEATABLE) for home in homes)


class Again:
    """It is made just before the call of the first of the `modules`.

    `step` returns the result's class and its items.
    """

    def __init__(
        self,
        modules: Sequence[torch.nn.Module],
        step: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> None:
        self._model, self._moment = modules[0], Moment(modules)
        self._call = partial(step, *args, **kwargs)
        self._inputs = _Versions(_torch.tree_leaves((args, kwargs)))
        self._weights = _Versions(_torch.trained_weights(modules))
        self._kept: dict[str, torch.Tensor] = {}
        self._results = _Versions([])
        self._hooks = weakref.WeakSet[_Hook]()
        """Each lives as long as the autograd node that it is on."""
        self._copies: list[torch.Tensor] = []
        self._has_graph, self._is_lost = True, False

    def watch(self, items: Mapping[str, Any]) -> None:
        self._kept = {key: x for key, x in items.items() if getattr(x, "grad_fn", None)}
        self._results = _Versions(list(self._kept.values()))
        for tensor in self._kept.values():
            self._hooks.add(hook := _Hook(self._before_backward))
            _torch.before_backward_of(tensor, hook)

    def run(self, keys: Collection[str]) -> dict[str, Any]:
        late = f"The script reads {', '.join(keys)}, which the call left out to save memory, but"
        if self._inputs.have_changed() or (self._weights.have_changed() and not self._copies):
            raise RuntimeError(f"{late} its inputs or weights have been changed since. {_REMEDY}")
        intact = {} if self._results.have_changed() else self._kept
        moved = {} if self._copies else {k: x for k, x in intact.items() if _torch.cut_history(x)}
        with self._regaining(moved.values()):
            if keys and self._hooks and self._has_graph:
                warnings.warn(
                    f"The script first reads {', '.join(keys)} after it has used the loss. So this "
                    f"one step holds two forwards, and may go over its budget. {_REMEDY}",
                    stacklevel=1,
                )
            with self._moment.restored(), holding(self._weights.tensors, self._copies):
                _, made = self._call()
                if other := next((k for k, x in intact.items() if _differs(x, made[k])), None):
                    raise RuntimeError(f"{late} the model now gives another {other}. {_REMEDY}")
                for key, first in moved.items():
                    _torch.give_history(first, made[key])
        self.watch(self._kept if intact else {})
        found = {key: made[key] for key in keys}
        return found if self._has_graph else _torch.detached(found)

    def mend(self) -> None:
        """After a `run` that failed, gives the loss its graph back if the call can be made."""
        if self._is_lost:
            with suppress(Exception):
                self.run(())

    @contextmanager
    def _regaining(self, cut: Collection[torch.Tensor]) -> Iterator[None]:
        """With no graph at all they would be constants, which a backward passes over in silence."""
        try:
            yield
            self._is_lost = False
        except BaseException:
            self._is_lost = bool(cut)
            sources = *self._weights.tensors, *self._inputs.tensors
            with torch.inference_mode(False):  # It turns gradients on too.
                for each in cut:
                    _torch.cut_history(each)
                    _torch.give_history(each, _Lost.apply(each, *sources))
            raise

    def _before_backward(self) -> None:
        self._has_graph &= _torch.keeps_graph()
        if self._copies:
            return
        if self._model not in _TOLD:
            _TOLD.add(self._model)
            _log.warning(
                "The script holds the model's result through backward, so tightfit copies %s of "
                "weights off the device each time, in case an output is read after the update. "
                'Keep only the loss, or pass outputs=["loss"].',
                spell_size(sum(each.nbytes for each in self._weights.tensors)),
            )
        self._copies = copies_of(self._weights.tensors)


def _differs(first: torch.Tensor, second: torch.Tensor) -> bool:
    return not first.dim() and bool((second - first).abs() / first.abs().clamp(min=1) > _ROUNDING)


class _Lost(torch.autograd.Function):
    """Stands for a graph that is gone, between a result and all that it was made from."""

    @staticmethod
    def forward(_: Any, result: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        return result.detach()

    @staticmethod
    def backward(*_: Any) -> Any:
        raise RuntimeError(
            "This result lost its graph when the script read an output that the call had left out, "
            f"and the call could not be made again. Call the model anew. {_REMEDY}"
        )


class _Hook:
    """It does not keep its method's object alive."""

    def __init__(self, method: Callable[[], None]) -> None:
        self._method = weakref.WeakMethod(method)

    def __call__(self, _: object) -> None:
        if method := self._method():
            method()


class _Versions:
    def __init__(self, values: Sequence[object]) -> None:
        self.tensors = [x for x in values if isinstance(x, torch.Tensor) and not x.is_inference()]
        self._versions = list(map(_torch.version, self.tensors))

    def have_changed(self) -> bool:
        return self._versions != list(map(_torch.version, self.tensors))
