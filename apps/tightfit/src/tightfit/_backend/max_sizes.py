"""Makes the sides that will grow symbolic, so that the first step can try their largest values.

`remat.max_sizes` declares them, or they are read off a trainer.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tightfit import _torch
from tightfit._spec.model import SpecError
from tightfit_adapters import Longest
from tightfit_step import Largest


def declare(
    max_sizes: Mapping[str, Sequence[int | None]],
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Largest:
    """Marks the batch's sides as dynamic, and returns the most that each may grow to."""
    named = {**inspect.signature(function).bind_partial(*args).arguments, **kwargs}
    tensors = {name: value for name, value in named.items() if isinstance(value, torch.Tensor)}
    largest: dict[int, int] = {}
    for name, shape in max_sizes.items():
        if name not in tensors or tensors[name].dim() != len(shape):
            found = f"the shape {list(tensors[name].shape)}" if name in tensors else list(tensors)
            raise SpecError(
                f"remat.max_sizes: {name!r} is not a tensor argument with {len(shape)} sides. "
                f"This call has {found}. Give a size or null for each side."
            )
        for axis, (side, most) in enumerate(zip(tensors[name].shape, shape, strict=True)):
            if most is None or most <= side:
                continue
            if side < 2:
                raise SpecError(
                    f"remat.max_sizes: side {axis} of {name!r} is {side} in the first batch, and "
                    "torch cannot trace that as a size that varies. Start with a larger batch."
                )
            largest[side] = max(most, largest.get(side, 0))
            for tensor in tensors.values():  # A mask or the labels would otherwise pin the side.
                if tensor.shape[axis : axis + 1] == (side,):
                    _torch.may_vary(tensor, axis)
    return Largest(largest, "That is for a batch as large as remat.max_sizes allows.")


def declare_for_trainer(longest: Longest, kwargs: Mapping[str, Any]) -> Largest | None:
    """Like `declare`, for the longest batch of the trainer that makes this call."""
    sides = declare({"input_ids": [None, longest.length]}, lambda: None, (), kwargs)
    which = "longest" if longest.is_certain else "longest possible"
    cause = f"That is for the trainer's {which} batch, with rows of {longest.length} tokens."
    return Largest(sides, cause, longest.is_certain, longest.accumulates) if sides else None
