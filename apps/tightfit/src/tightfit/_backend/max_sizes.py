"""`remat.max_sizes`: makes the declared sides symbolic, so the first step can try their tops."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tightfit import _torch
from tightfit._spec.model import SpecError


def declare(
    max_sizes: Mapping[str, Sequence[int | None]],
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> dict[int, int]:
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
    return largest
