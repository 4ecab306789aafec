"""The parameters that a step reads, and what becomes of their gradients."""

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from tightfit_graph import is_away
from tightfit_step import _torch
from tightfit_step._backward.in_backward.handle import owner_of
from tightfit_step._divide.room import GradientUse
from tightfit_step._observe.engines import sharded_inputs
from tightfit_step._observe.hooks import copying_bytes
from tightfit_step._observe.optimizers import update_bytes

_FRESH = GradientUse()


@dataclass(frozen=True)
class GraphInputs:
    """What the real inputs of a call tell, and its joint graph does not. Keys are positions."""

    sharded: dict[int, int]
    """The parameters that an engine has gathered, each with the bytes of gradient that stay."""
    gradients: int
    """The bytes of all the gradients that stay if autograd frees none."""
    early_gradients: dict[int, tuple[int, bool]]
    """The parameters that want their gradients early, as `handing_over` takes them."""
    hook_room: int
    """The most that is reserved there for the gradient hooks of one parameter."""


class Parameters:
    """The parameters that a step's graphs read, each once. It keeps none of them alive."""

    def __init__(self) -> None:
        self._seen = WeakIdKeyDictionary()
        self._sized: list[tuple[weakref.ref[torch.Tensor], int]] = []
        self.trained_count = 0
        """How many of them needed a gradient at the latest `read`."""

    def __contains__(self, tensor: object) -> bool:
        return tensor in self._seen

    def note(self, inputs: Iterable[object]) -> None:
        self._seen.update((x, None) for x in inputs if _is_parameter(x))
        self._sized = [
            (weakref.ref(each), _torch.local_bytes(each))
            for each in self._seen
            if not is_away(each)
        ]

    @property
    def trained(self) -> list[torch.Tensor]:
        """Those that need a gradient, and are not offloaded."""
        return [each for each in self._seen if each.requires_grad and not is_away(each)]

    @property
    def bytes(self) -> int:
        return sum(map(_torch.local_bytes, self._seen))

    @property
    def trained_bytes(self) -> int:
        return sum(_torch.local_bytes(each) for each in self._seen if each.requires_grad)

    def read(self) -> tuple[GradientUse, int, int]:
        """Returns the gradients' use, the bytes of those that stay, and of those that exist now."""
        staying = existing = stepped = hooked = self.trained_count = 0
        for held, size in self._sized:  # The script may freeze or thaw any of them between steps.
            if (parameter := held()) is None or not parameter.requires_grad:
                continue
            self.trained_count += 1
            if _torch.hooks_after_storing(parameter):
                if owner_of(parameter):
                    stepped += 1
                    continue
                hooked += 1
            staying += size
            if parameter.grad is not None:
                existing += size
        is_fresh = not (existing or stepped or hooked)
        return _FRESH if is_fresh else GradientUse(existing > 0, stepped, hooked), staying, existing


def read_inputs(inputs: Sequence[Any], use: GradientUse) -> GraphInputs:
    sharded = sharded_inputs(inputs)
    early = {} if sharded else _early_gradients(inputs, use)
    return GraphInputs(
        sharded,
        sum(sharded.get(i, _torch.local_bytes(inputs[i])) for i in trained_positions(inputs)),
        early,
        max((copying_bytes(inputs[i]) for i in early), default=0),
    )


def trained_positions(inputs: Sequence[Any]) -> list[int]:
    """Returns the positions of the inputs that get a `.grad`."""
    tensors = ((i, x) for i, x in enumerate(inputs) if isinstance(x, torch.Tensor))
    return [i for i, x in tensors if x.requires_grad and x.is_leaf]


def lingering_bytes(
    inputs: Sequence[Any], dropped: Iterable[int], use: GradientUse, read: set[int]
) -> int:
    """Returns the bytes of the `dropped` gradients that stay, and adds the inputs to `read`.

    Autograd keeps a gradient until all its terms have come. `read` has the ids of the leaves that
    earlier parts of the step have read.
    """
    weights = [inputs[i] for i in dropped]
    staying = [each for each in weights if id(each) in read or not _is_dropped(each, use)]
    read.update(id(each) for each in inputs if getattr(each, "is_leaf", False))
    return sum(map(_torch.local_bytes, staying))


def _early_gradients(inputs: Sequence[Any], use: GradientUse) -> dict[int, tuple[int, bool]]:
    leaves = {i: x for i, x in enumerate(inputs) if _is_parameter(x) and x.requires_grad}
    wanted = {i: x for i, x in leaves.items() if _is_dropped(x, use)}
    if stays := use.hooked > 0 and not wanted:
        wanted = {i: x for i, x in leaves.items() if _torch.hooks_after_storing(x)}
    pairs = zip(wanted.items(), update_bytes(wanted.values()), strict=True)
    return {i: (max(update, copying_bytes(x)), stays) for (i, x), update in pairs}


def _is_dropped(parameter: torch.Tensor, use: GradientUse) -> bool:
    return use.adds or owner_of(parameter) is not None


def _is_parameter(value: Any) -> bool:
    return isinstance(value, torch.nn.Parameter) or (
        isinstance(value, torch.Tensor) and owner_of(value) is not None
    )
