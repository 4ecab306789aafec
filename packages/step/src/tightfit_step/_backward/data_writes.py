"""Refuses a backward after a write through `.data` to a tensor that eager has saved.

Autograd does not see such a write, so eager's backward mixes the new value with activations that
came from the old one. A plan that recomputes, or works ahead, would mix them otherwise. Comparing
values would read every weight twice in each step, so the uses of `.data` are watched instead.
"""

import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from tightfit_graph import SavedByEager
from tightfit_step import _torch
from tightfit_step._patches import watch_data

_Call = Callable[..., Any]

_WAITING: set[weakref.ref["_Forward"]] = set()
"""The calls whose backward is still to come."""
_ALIASES = weakref.WeakValueDictionary[int, torch.Tensor]()
"""What `.data` has given, and the script still holds."""


def watch_data_writes(user: object) -> None:
    watch_data(user, _on_data)


def checking_data_writes(compiled: _Call, saved: SavedByEager, written: Sequence[int]) -> _Call:
    """Returns `compiled` with the check before its backward. A `Tracker` must be open.

    `written` are the positions of the inputs that the graph itself changes through `.data`.
    """

    def run(*inputs: Any) -> Any:
        for position in written:
            _before_replacing(inputs[position], None)
        outputs, node = _torch.with_node(compiled, inputs)
        if node:
            node.register_prehook(_Forward(saved, inputs, outputs).check)
        return outputs

    return run


class _Forward:
    """One call of a graph. It lives as long as its autograd node."""

    def __init__(self, saved: SavedByEager, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        self._saved = saved
        self._inputs = [weakref.ref(inputs[position]) for position in saved.inputs]
        self._outputs = [weakref.ref(outputs[position]) for position in saved.moved_outputs]
        self._aliases: list[tuple[torch.Tensor, int]] = []
        self._replaced: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._key = weakref.ref(self, _WAITING.discard)
        _WAITING.add(self._key)
        for alias in _living(_ALIASES.valuerefs()):
            self.note_alias(alias, alias)

    def note_alias(self, tensor: torch.Tensor, alias: torch.Tensor) -> None:
        if _torch.storage_id(tensor) in self._moved:
            self._aliases.append((alias, _torch.version(alias)))

    def note_replacing(self, tensor: torch.Tensor, new: torch.Tensor | None) -> None:
        """Remembers an input that is about to change. `new` is None for a write in place."""
        if id(tensor) in self._replaced or not any(each() is tensor for each in self._inputs):
            return
        if new is None or _are_comparable(new, tensor):
            old = tensor.detach()
            self._replaced[id(tensor)] = tensor, old.clone() if new is None else old

    def check(self, _: object) -> None:
        changed = [alias for alias, version in self._aliases if _torch.version(alias) != version]
        pairs = (pair for pair in self._replaced.values() if _are_comparable(*pair))
        changed += [new for new, old in pairs if not torch.equal(new, old)]
        if not _torch.keeps_graph():
            _WAITING.discard(self._key)
            self._aliases, self._replaced = [], {}
        if changed:
            raise RuntimeError(
                f"A tensor of shape {list(changed[0].shape)} that backward needs was changed "
                "through `.data` after the forward. The plan reads it at other times than eager "
                "does, so the gradients would differ. Change it after backward(), or have the "
                "forward use a clone() of it."
            )

    @functools.cached_property
    def _moved(self) -> Mapping[int, Any]:
        """The storages read at other times than in eager. Weak references reserve their ids."""
        pairs = zip(self._saved.inputs, self._inputs, strict=True)
        moved = [each for position, each in pairs if position in self._saved.moved_inputs]
        tensors = filter(_torch.has_storage, _living([*moved, *self._outputs]))
        return {_torch.storage_id(each): _torch.weak_storage(each) for each in tensors}


def _on_data(tensor: torch.Tensor, data: torch.Tensor, is_set: bool, _: object) -> None:
    if is_set:
        _before_replacing(tensor, data)
    elif _torch.has_storage(tensor) and _torch.has_storage(data) and not data.is_inference():
        _ALIASES[id(data)] = data
        for forward in _living(list(_WAITING)):
            forward.note_alias(tensor, data)


def _before_replacing(tensor: torch.Tensor, new: torch.Tensor | None) -> None:
    for forward in _living(list(_WAITING)):
        forward.note_replacing(tensor, new)


def _are_comparable(one: torch.Tensor, other: torch.Tensor) -> bool:
    """False after an engine has moved, cast, sharded or freed a weight, which it brings back."""
    forms = {(each.shape, each.dtype, each.device) for each in (one, other)}
    return len(forms) == 1 and all(
        _torch.has_storage(each) and each.untyped_storage().nbytes() for each in (one, other)
    )


def _living(references: Sequence[Callable[[], Any]]) -> Iterator[Any]:
    return (found for each in references if (found := each()) is not None)
