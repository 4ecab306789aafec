"""Torch's attention kernels behind one interface, which gives each the layouts that it assumes.

Tensors are (batch, head, position, width), and the keys and values may have fewer heads. `forward`
returns the output and the *row sums*: the logsumexp of each row of scores. `backward` takes those
too, and returns three gradients. The last two may have one head for each query head.

Paths in the comments are under `aten/src/ATen/native` in torch's source.
"""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from tightfit_graph._runs.masks import Block

aten = torch.ops.aten

ALIGNMENT = 32
"""The memory-efficient kernel pads its row sums to this many queries, and wants a mask aligned."""
SEQUENCE_ROWS = 128
"""Flash attention's backward takes scratch for this many more queries with each sequence."""
FREE_SEQUENCES = 16
"""A call takes no more scratch than one of the whole batch in this many sequences."""
_POSITIONS_FIRST = (0, 2, 1, 3)


class Kernel(Protocol):
    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Any: ...

    def backward(self, incoming: Tensor, operands: Sequence[Tensor], *saved: Tensor) -> Any: ...


def unmasked_kernel(
    operands: Sequence[Tensor], is_causal: bool, scale: float | None, is_whole: bool
) -> Kernel:
    """Returns eager's kernel for a whole call. A partial call avoids cuDNN, which would build a
    plan for it, and whose workspace is not documented."""
    if operands[0].is_cpu:
        return OnCpu(None, is_causal, scale)
    if is_whole:
        with torch.enable_grad():
            chosen = SDPBackend(aten._fused_sdp_choice(*_as_trained(operands), is_causal=is_causal))
        if chosen == SDPBackend.CUDNN_ATTENTION:
            return Cudnn(is_causal, scale)
        if chosen == SDPBackend.EFFICIENT_ATTENTION:
            return Efficient(None, is_causal, scale)
    if has_flash(operands):
        return Flash(is_causal, scale, is_whole or not has_sequences(operands[0].device))
    return Efficient(None, is_causal, scale)


def masked_kernel(bias: Tensor, query: Tensor, keys: int, scale: float | None) -> Kernel:
    sides = (*query.shape[:3], keys)
    if query.is_cpu:
        return OnCpu(bias.expand(sides), False, scale)
    if bias.dtype != query.dtype:
        # Only cuDNN takes a wider mask. Shifting a row changes no weight, and the entries that
        # matter are then near 0, where they round least.
        bias = bias - bias.amax(3, keepdim=True).nan_to_num(neginf=0.0)
    padded = query.new_empty((*bias.shape[:3], aligned(keys)))
    return Efficient(padded[..., :keys].copy_(bias).expand(sides), False, scale)


def has_flash(operands: Sequence[Tensor]) -> bool:
    """True if flash attention is enabled, and accepts these operands in forward and backward."""
    cuda, (query, key, value) = torch.backends.cuda, _as_trained(operands)
    with torch.enable_grad():
        asked = cuda.SDPAParams(query, key, value, None, 0.0, False, False)
        return query.size(3) % 8 == 0 and cuda.can_use_flash_attention(asked)


@cache
def has_sequences(device: torch.device) -> bool:
    """True if flash attention takes variable-length sequences here. Only a trial call can tell."""
    token = torch.zeros(2, 1, 8, dtype=torch.float16, device=device)
    bounds = torch.arange(0, 3, 2, dtype=torch.int32, device=device)
    try:
        aten._flash_attention_forward(token, token, token, bounds, bounds, 2, 2, 0.0, True, False)
    except NotImplementedError:
        warnings.warn(
            f"Flash attention on {device} takes no sequences of variable length, so padded and "
            "packed rows go in tiles, which is slower.",
            stacklevel=1,
        )
        return False
    return True


def aligned(count: int) -> int:
    return (count + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT


def in_order(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """Returns `tensor`, or a copy, that is dense with its axes in `order`, outermost first."""
    return tensor.permute(*order).contiguous().permute(*map(order.index, range(len(order))))


@dataclass(frozen=True)
class OnCpu:
    bias: Tensor | None
    is_causal: bool
    scale: float | None

    def forward(self, *operands: Tensor) -> Any:
        return aten._scaled_dot_product_flash_attention_for_cpu(
            *_repeated(operands), 0.0, self.is_causal, attn_mask=self.bias, scale=self.scale
        )

    def backward(self, incoming: Tensor, operands: Sequence[Tensor], *saved: Tensor) -> Any:
        output, sums = saved
        return aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *(incoming, *_repeated(operands), output, sums[..., : output.size(2)]),
            *(0.0, self.is_causal),
            attn_mask=self.bias,
            scale=self.scale,
        )


@dataclass(frozen=True)
class Efficient:
    bias: Tensor | None
    is_causal: bool
    scale: float | None

    def forward(self, *operands: Tensor) -> Any:
        return aten._scaled_dot_product_efficient_attention(
            *_repeated(operands), self.bias, True, 0.0, self.is_causal, scale=self.scale
        )[:2]

    def backward(self, incoming: Tensor, operands: Sequence[Tensor], *saved: Tensor) -> Any:
        output, sums = saved
        if output.itemsize == 2:  # It reads no row stride: see `o_strideM` in kernel_backward.h.
            output = in_order(output, _POSITIONS_FIRST)
        sums = sums[..., : aligned(output.size(2))].contiguous()
        unread = torch.zeros((), dtype=torch.int64, device="cpu")  # The seed, without dropout.
        return aten._scaled_dot_product_efficient_attention_backward(
            *(incoming, *_repeated(operands), self.bias, output, sums, unread, unread, 0.0),
            *([True, True, True, False], self.is_causal),
            scale=self.scale,
        )[:3]


@dataclass(frozen=True)
class Flash:
    """Flash attention. With `is_causal`, there must be as many queries as keys."""

    is_causal: bool
    scale: float | None
    is_dense: bool
    """True to run the plain forward kernel, and False for the variable-length one."""

    def forward(self, *operands: Tensor) -> Any:
        if self.is_dense:
            kernel = aten._scaled_dot_product_flash_attention
            return kernel(*operands, 0.0, self.is_causal, scale=self.scale)[:2]
        # With few heads that kernel would split the keys, into several float32 outputs. The one
        # for sequences does not.
        batch, lengths = len(operands[0]), [each.size(2) for each in operands[:2]]
        steps = torch.arange(batch + 1, dtype=torch.int32, device=operands[0].device)
        output, sums = aten._flash_attention_forward(
            *map(_as_one_row, operands),
            *(steps * lengths[0], steps * lengths[1], *lengths, 0.0, self.is_causal, False),
            scale=self.scale,
        )[:2]
        return _as_batch(output, batch), _sums_as_batch(sums, batch)

    def backward(self, incoming: Tensor, operands: Sequence[Tensor], *saved: Tensor) -> Any:
        (output, sums), (queries, keys) = saved, (each.size(2) for each in operands[:2])
        return aten._scaled_dot_product_flash_attention_backward(
            *(incoming, *operands, output, sums[..., :queries].contiguous(), None, None),
            *(queries, keys, 0.0, self.is_causal, *_unread_state(output)),
            scale=self.scale,
        )


@dataclass(frozen=True)
class Cudnn:
    is_causal: bool
    scale: float | None

    def forward(self, *operands: Tensor) -> Any:
        kernel = aten._scaled_dot_product_cudnn_attention
        output, sums = kernel(*operands, None, True, 0.0, self.is_causal, scale=self.scale)[:2]
        return output, sums.view(output.shape[:3])

    def backward(self, incoming: Tensor, operands: Sequence[Tensor], *saved: Tensor) -> Any:
        (output, sums), (queries, keys) = saved, (each.size(2) for each in operands[:2])
        # cudnn/MHA.cpp caches a plan by the strides of the three operands alone. So the rest must
        # always have one layout: the queries', which the forward gives its output.
        order = sorted(range(4), key=operands[0].stride, reverse=True)
        unread = output.new_empty((), dtype=torch.int64)
        return aten._scaled_dot_product_cudnn_attention_backward(
            *(in_order(incoming, order), *operands, in_order(output, order)),
            *(sums[..., :queries, None].contiguous(), unread, unread, None, None, None),
            *(queries, keys, 0.0, self.is_causal),
            scale=self.scale,
        )


@dataclass(frozen=True)
class VariableLength:
    """Flash attention over the blocks of a mask, with the batch as one row of tokens.

    No token is gathered. Those between two blocks become sequences with no keys, or with no
    queries, for which flash_fwd_kernel.h and flash_bwd_kernel.h write zeros and row sums of
    infinity. So the results of several calls just add up.
    """

    blocks: Sequence[Block]
    window: int
    scale: float | None

    def forward(self, *operands: Tensor) -> Any:
        query, key, value = map(_as_one_row, operands)
        output = query.new_zeros(query.shape)
        sums = query.new_full((query.size(1), len(query)), math.inf, dtype=torch.float32)
        for rows, keys, args, kwargs in self._calls(query):
            part, of_part = aten._flash_attention_forward(
                query[rows], key[keys], value[keys], *args, False, **kwargs
            )[:2]
            output[rows].add_(part)
            sums[:, rows].clamp_(max=of_part)
            del part, of_part
        batch = len(operands[0])
        return _as_batch(output, batch), _sums_as_batch(sums, batch)

    def backward(self, incoming: Tensor, operands: Sequence[Tensor], *saved: Tensor) -> Any:
        batch, _, queries, _ = incoming.shape
        sums = saved[1][..., :queries].transpose(0, 1).flatten(1)
        incoming, query, key, value, output = map(_as_one_row, (incoming, *operands, saved[0]))
        totals = [each.new_zeros(each.shape) for each in (query, key, value)]
        for rows, keys, args, kwargs in self._calls(query):
            parts = aten._flash_attention_backward(
                *(incoming[rows], query[rows], key[keys], value[keys], output[rows]),
                *(sums[:, rows].contiguous(), *args, *_unread_state(query)),
                **kwargs,
            )
            for total, place, part in zip(totals, (rows, keys, keys), parts, strict=True):
                total[place].add_(part)
            del parts, part
        return [_as_batch(total, batch) for total in totals]

    def _calls(self, query: Tensor) -> Iterator[tuple[slice, slice, tuple[Any, ...], Any]]:
        """Yields each call's queries and keys, and the arguments that describe its sequences."""
        for is_causal in (True, False):
            blocks = (block for block in self.blocks if block.is_causal == is_causal)
            how: dict[str, Any] = {"scale": self.scale}
            if has_window := is_causal and self.window > 0:
                how |= {"window_size_left": self.window - 1, "window_size_right": 0}
            for bounds in _bounds(blocks, len(query)):
                sides = [*zip(*bounds, strict=True)]
                # With a longest sequence of 1, `mha_varlen_fwd` would take this for decoding.
                longest = [max(2, *(b - a for a, b in pairwise(side))) for side in sides]
                own = [[each - side[0] for each in side] for side in sides]
                own_bounds = torch.tensor(own, dtype=torch.int32, device="cpu")
                own_bounds = own_bounds.to(query.device, non_blocking=True)
                rows, keys = (slice(side[0], side[-1]) for side in sides)
                yield rows, keys, (*own_bounds, *longest, 0.0, is_causal and not has_window), how


def _bounds(blocks: Iterator[Block], tokens: int) -> Iterator[list[tuple[int, int]]]:
    """Yields, for each call, the query and key positions where its sequences start or end."""
    bounds: list[tuple[int, int]] = []
    for block in blocks:
        start, end = (block.first_query, block.first_key), (block.query_stop, block.key_stop)
        if bounds:
            steps = dict.fromkeys([bounds[-1], (block.first_query, bounds[-1][1]), start, end])
            longer = [*bounds[:-1], *steps]
            extra = SEQUENCE_ROWS * (len(longer) - 1 - FREE_SEQUENCES)
            if block.query_stop - bounds[0][0] + extra <= tokens:
                bounds = longer
                continue
            yield bounds
        bounds = [start, end]
    if bounds:
        yield bounds


def _as_one_row(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, 2).flatten(0, 1)


def _as_batch(tensor: Tensor, batch: int) -> Tensor:
    return torch.unflatten(tensor, 0, (batch, -1)).transpose(1, 2)


def _sums_as_batch(sums: Tensor, batch: int) -> Tensor:
    return torch.unflatten(sums, 1, (batch, -1)).transpose(0, 1)


def _repeated(operands: Sequence[Tensor]) -> list[Tensor]:
    """Returns the operands with each key and value head repeated for each of its query heads."""
    query, *shared = operands
    repeats = -1, -1, query.size(1) // shared[0].size(1), -1, -1
    return [query, *(each[:, :, None].expand(repeats).flatten(1, 2) for each in shared)]


def _as_trained(operands: Sequence[Tensor]) -> list[Tensor]:
    """Returns stand-ins that require gradients, since some GPUs lack a backward for some widths."""
    heads = -1, operands[0].size(1), -1, -1
    return [each.detach()[:, :1].expand(heads).detach().requires_grad_() for each in operands]


def _unread_state(like: Tensor) -> tuple[Tensor, Tensor]:
    """Returns an uninitialized generator state, which flash attention reads only for dropout."""
    state = like.new_empty(2, dtype=torch.uint64)
    return state, state[0]
