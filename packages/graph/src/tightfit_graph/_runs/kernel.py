"""Launches a hand-written Triton kernel so that it writes only to new tensors.

A dumped graph includes this file, so it imports nothing of tightfit's.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx.node import map_aggregate


def run_kernel(
    kernel: Any,
    tensors: Sequence[torch.Tensor],
    numbers: Sequence[Any],
    *,
    results: Sequence[Any],
    arguments: Mapping[str, Any],
    constants: Mapping[str, Any],
    blocks: Mapping[str, Any],
    grids: Sequence[tuple[Mapping[str, Any], Any]],
) -> list[torch.Tensor]:
    """Launches the kernel, and returns the tensors that it has written.

    `arguments` are indices into the concatenation of tensors, numbers and results. So are the
    `blocks` of the arguments that are tensor descriptors, and each configuration's grid.
    """
    made = kernel_results(tensors, numbers, results=results)
    for result, (source, *_) in zip(made, results, strict=True):
        if source is not None and result.numel():
            span = [result.untyped_storage().nbytes() // result.itemsize]  # With any gaps.
            result.as_strided(span, [1]).copy_(tensors[source].as_strided(span, [1]))
    values = [*tensors, *numbers, *made]

    def filled(positions: Any) -> Any:
        return map_aggregate(positions, lambda i: values[i])  # type: ignore[index]

    def grid(chosen: Mapping[str, Any]) -> Any:
        return next(filled(sides) for config, sides in grids if config.items() <= chosen.items())

    named = {name: filled(positions) for name, positions in arguments.items()}
    for name, block in blocks.items():
        from triton.tools.tensor_descriptor import TensorDescriptor

        named[name] = TensorDescriptor.from_tensor(named[name], list(filled(block)))
    with torch.cuda.device_of([*made, *tensors][0]):
        kernel[grid](**named, **constants)
    return made


def kernel_results(
    tensors: Sequence[torch.Tensor], numbers: Sequence[Any], *, results: Sequence[Any]
) -> list[torch.Tensor]:
    """Allocates each result, with the layout of its source tensor or with sizes from `numbers`."""
    made = []
    for source, dtype, device, shape, strides in results:
        if source is None:
            shape, strides = ([numbers[i] for i in each] for each in (shape, strides))
        else:
            shape, strides = tensors[source].shape, tensors[source].stride()
        made.append(torch.empty_strided(shape, strides, dtype=dtype, device=device))
    return made
