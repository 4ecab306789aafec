"""The parameters that a step reads, and what becomes of their gradients."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from tightfit_step import _torch
from tightfit_step._hooks import copying_bytes
from tightfit_step._in_backward import owner_of
from tightfit_step._optimizers import update_bytes
from tightfit_step._room import Fate

_FRESH = Fate()


class Parameters:
    """The parameters that a step's graphs read, each once. It keeps none of them alive."""

    def __init__(self) -> None:
        self._seen = WeakIdKeyDictionary()
        self._trained: list[tuple[weakref.ref[torch.Tensor], int]] = []

    def note(self, inputs: Iterable[object]) -> None:
        self._seen.update((x, None) for x in inputs if _is_parameter(x))
        trained = (each for each in self._seen if each.requires_grad)
        self._trained = [(weakref.ref(each), _torch.local_bytes(each)) for each in trained]

    def __contains__(self, tensor: object) -> bool:
        return tensor in self._seen

    def __iter__(self) -> Iterator[torch.Tensor]:
        yield from self._seen

    @property
    def trained(self) -> list[torch.Tensor]:
        return [each for each in self._seen if each.requires_grad]

    @property
    def bytes(self) -> int:
        return sum(map(_torch.local_bytes, self._seen))

    @property
    def trained_bytes(self) -> int:
        return sum(map(_torch.local_bytes, self.trained))

    def read(self) -> tuple[Fate, int, int]:
        """The fate now, the bytes of the gradients that stay, and of those that exist already."""
        staying = existing = stepped = hooked = 0
        for held, size in self._trained:
            if (parameter := held()) is None:
                continue
            if _torch.has_hooks_after_storing(parameter):
                if owner_of(parameter):
                    stepped += 1
                    continue
                hooked += 1
            staying += size
            if parameter.grad is not None:
                existing += size
        is_fresh = not (existing or stepped or hooked)
        return _FRESH if is_fresh else Fate(existing > 0, stepped, hooked), staying, existing


def takers(inputs: Sequence[Any], fate: Fate) -> dict[int, tuple[int, bool]]:
    """The inputs that gain from an early gradient, as `tightfit_graph.handing_over` takes them."""
    leaves = {i: x for i, x in enumerate(inputs) if _is_parameter(x) and x.requires_grad}
    wanted = {i: x for i, x in leaves.items() if is_dropped(x, fate)}
    if stays := fate.hooked > 0 and not wanted:
        wanted = {i: x for i, x in leaves.items() if _torch.has_hooks_after_storing(x)}
    pairs = zip(wanted.items(), update_bytes(wanted.values()), strict=True)
    return {i: (max(update, copying_bytes(x)), stays) for (i, x), update in pairs}


def is_dropped(parameter: torch.Tensor, fate: Fate) -> bool:
    return fate.adds or owner_of(parameter) is not None


def _is_parameter(value: Any) -> bool:
    return isinstance(value, torch.nn.Parameter) or (
        isinstance(value, torch.Tensor) and owner_of(value) is not None
    )
