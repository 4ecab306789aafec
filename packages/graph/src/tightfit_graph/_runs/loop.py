"""Runs one body over tiles of rows."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

WIDENED_PARTS = 8
"""Without a kernel that sums into 32 bits, the larger factor is widened in this many parts."""


def loop_results(
    tensors: Sequence[torch.Tensor], sizes: Sequence[int], *, dtypes: Sequence[Any], **_: Any
) -> list[torch.Tensor]:
    """Allocates one matrix for each dtype. Their shapes are the first pairs of `sizes`."""
    sides = zip(sizes[::2], sizes[1::2], dtypes, strict=False)
    return [tensors[0].new_empty((rows, width), dtype=dtype) for rows, width, dtype in sides]


def run_loop(
    body: Callable[..., Sequence[torch.Tensor]],
    tensors: Sequence[torch.Tensor],
    sizes: Sequence[int],
    *,
    tile: int,
    masks: int,
    entries: int,
    totals: int,
    dtypes: Sequence[Any],
) -> list[torch.Tensor]:
    """Runs `body` on each tile of the first `entries` tensors, with the other tensors whole.

    The body accumulates into the first `totals` results, and returns its tile of the others. A
    short last tile repeats its last row, but the first `masks` tensors are padded with False.
    """
    results = loop_results(tensors, sizes, dtypes=dtypes)
    zeros = [total.zero_() for total in results[:totals]]
    whole = [*tensors[entries:], *zeros, *sizes[2 * len(dtypes) :]]
    for start in range(0, len(tensors[0]), tile):
        tiles = (_tile(each, start, tile, i < masks) for i, each in enumerate(tensors[:entries]))
        _store(results[totals:], body(*tiles, *whole), start)
    return results


def add_product(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    """Adds a product of 16-bit matrices to a float32 one, without rounding it to 16 bits first."""
    if left.is_cuda and _sums_into_float32(left):
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
        return
    if len(total) < total.size(1):
        total, left, right = total.T, right.T, left.T
    right = right.float()
    for sums, rows in zip(total.chunk(WIDENED_PARTS), left.chunk(WIDENED_PARTS), strict=True):
        sums.addmm_(rows.float(), right)


def _sums_into_float32(factor: torch.Tensor) -> bool:
    """True if cuBLAS can output float32 from this operand: see `gemm` in torch's CUDABlas.cpp."""
    if factor.dtype == torch.float16:
        return not torch.backends.cuda.matmul.allow_fp16_accumulation
    return torch.cuda.get_device_capability(factor.device) >= (8, 0)


def _tile(matrix: torch.Tensor, start: int, rows: int, is_mask: bool) -> torch.Tensor:
    part = matrix[start : start + rows]
    if len(part) < rows:
        filler = torch.zeros_like(part[-1:]) if is_mask else part[-1:]
        part = torch.cat([part, filler.expand(rows - len(part), -1)])
    return part.contiguous()


def _store(results: Sequence[torch.Tensor], pieces: Sequence[torch.Tensor], start: int) -> None:
    for result, piece in zip(results, pieces, strict=True):
        place = result[start : start + len(piece)]
        place.copy_(piece[: len(place)])
