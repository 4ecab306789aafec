"""Attention over a few heads at a time, under a mask that is never built whole.

A plain causal mask becomes the kernel's `is_causal`. A mask that only pads, packs or sets a window
goes to variable-length flash attention, if available. Any other is built a tile at a time.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch

from tightfit_graph._runs.attention_kernels import (
    FREE_SEQUENCES,
    Flash,
    Kernel,
    VariableLength,
    aligned,
    has_flash,
    has_sequences,
    in_order,
    masked_kernel,
    unmasked_kernel,
)
from tightfit_graph._runs.masks import CAUSAL, WHOLE, Block, mask_tile, read_blocks

Tensors = Sequence[torch.Tensor]


def attention_results(
    tensors: Tensors, _: Sequence[int], *, orders: Sequence[Sequence[int]], **__: Any
) -> list[torch.Tensor]:
    """Allocates the output and its row sums, or the three gradients if there are three `orders`."""
    query, key, value = tensors[:3]
    is_backward, output = len(orders) == 3, [*query.shape[:3], value.size(3)]
    shapes = [list(each.shape) for each in (query, key, value)] if is_backward else [output]
    made = [
        torch.empty_permuted(shape, list(order), dtype=query.dtype, device=query.device)
        for shape, order in zip(shapes, orders, strict=True)
    ]
    return made if is_backward else [*made, _empty_sums(query)]


def run_attention(
    mask: Callable[..., Any] | None, tensors: Tensors, sizes: Sequence[int], **settings: Any
) -> list[torch.Tensor]:
    query, key, value, *rest = tensors
    calls = _Calls(mask, rest, (query, key, value), **settings)
    if kernel := calls.only_kernel:
        output, part = kernel.forward(query, key, value)
        sums = _empty_sums(query).fill_(math.inf)
        sums[..., : part.size(2)] = part
        return [in_order(output, settings["orders"][0]), sums]
    output, sums = attention_results(tensors, sizes, **settings)
    sums.fill_(math.inf)
    for shared in calls.key_heads():
        for at, keys, kernel in calls.reading(shared):
            operands = query[at], key[:, shared, keys], value[:, shared, keys]
            output[at], part = kernel.forward(*operands)
            sums[at[:2]].narrow(2, at[2].start, part.size(2)).copy_(part)
            del kernel, part
    return [output, sums]


def run_attention_backward(
    mask: Callable[..., Any] | None, tensors: Tensors, sizes: Sequence[int], **settings: Any
) -> list[torch.Tensor]:
    query, key, value, incoming, output, sums, *rest = tensors
    calls = _Calls(mask, rest, (query, key, value), **settings)
    if kernel := calls.only_kernel:
        parts = [*kernel.backward(incoming, (query, key, value), output, sums)]
        places = zip((query, key, value), settings["orders"], strict=True)
        return [in_order(_without_repeats(parts.pop(0), like), order) for like, order in places]
    of_query, *of_shared = results = attention_results(tensors, sizes, **settings)
    for shared in calls.key_heads():
        totals = [each[:, shared].zero_().to(calls.summed_in) for each in of_shared]
        for at, keys, kernel in calls.reading(shared):
            operands = query[at], key[:, shared, keys], value[:, shared, keys]
            saved = output[at], sums[at[:2]][:, :, at[2].start :]
            of_query[at], *parts = kernel.backward(incoming[at], operands, *saved)
            for total in totals:
                _add_repeats(total[:, :, keys], parts.pop(0))
            del kernel, total
        for result in of_shared:
            result[:, shared] = totals.pop(0)
    return results


class _Calls:
    """The kernel calls that make up one attention.

    `rest` holds the results of `run_spans` if `has_spans`, and then the mask's operands. `assumed`
    is for measuring: it forces a "causal" mask, or the costliest "blocks".
    """

    def __init__(
        self,
        mask: Callable[..., Any] | None,
        rest: Tensors,
        operands: Tensors,
        *,
        heads: int,
        tile: int,
        tables: int,
        has_spans: bool,
        is_causal: bool,
        scale: float | None,
        assumed: str | None = None,
        **_: Any,
    ) -> None:
        self._query, self._key, _value = operands
        self._mask, self._operands, self._tables = mask, rest[2 * has_spans :], tables
        self._heads, self._tile, self._scale = heads, tile, scale
        self._spans = rest[0].tolist() if has_spans else [[0, 0]] * -(-operands[0].size(2) // tile)
        blocks, window = read_blocks(rest[1]) if has_spans else ([], 0)
        blocks = _costliest_blocks(self._query, self._key) if assumed == "blocks" else blocks
        is_whole = heads == self._query.size(1)
        self._for_all_rows: Kernel | None = None
        if mask is None or self._spans[0][0] == CAUSAL or assumed == "causal":
            is_causal = is_causal or mask is not None
            self._for_all_rows = unmasked_kernel(operands, is_causal, scale, is_whole)
        elif blocks and has_flash(operands) and has_sequences(self._query.device):
            self._for_all_rows = VariableLength(blocks, window, scale)
        self.only_kernel = self._for_all_rows if is_whole else None
        # Flash attention sums over a group of heads itself, so one call may give a whole gradient.
        has_groups = heads * self._key.size(1) >= self._query.size(1)
        adds_once = has_groups and isinstance(self._for_all_rows, Flash | VariableLength)
        self.summed_in = self._query.dtype if adds_once else _summed_in(self._query)

    def key_heads(self) -> list[slice]:
        count = self._key.size(1)
        step = max(self._heads * count // self._query.size(1), 1)
        return [slice(first, first + step) for first in range(0, count, step)]

    def reading(self, shared: slice) -> Iterator[tuple[tuple[slice, slice, slice], slice, Kernel]]:
        """Yields the queries, keys and kernel of each call that reads the `shared` key heads."""
        group = self._query.size(1) // self._key.size(1)
        for first in range(shared.start * group, shared.stop * group, self._heads):
            own = slice(first, first + self._heads)
            if self._for_all_rows:
                yield (WHOLE, own, slice(0, None)), WHOLE, self._for_all_rows
                continue
            for index, (before, after) in enumerate(self._spans):
                rows = slice(index * self._tile, (index + 1) * self._tile)
                keys = slice(before, self._key.size(2) - after)
                yield (WHOLE, own, rows), keys, self._masked(own, rows, keys)

    def _masked(self, heads: slice, rows: slice, keys: slice) -> Kernel:
        assert self._mask
        bias = mask_tile(self._mask, self._operands, self._tables, rows, keys, heads)
        return masked_kernel(bias, self._query[:, heads, rows], keys.stop - keys.start, self._scale)


def _costliest_blocks(query: torch.Tensor, key: torch.Tensor) -> list[Block]:
    """Returns causal and full blocks that each cover all tokens, in the most sequences per call."""
    counts = [len(each) * each.size(2) for each in (query, key)]
    cuts = [[n * i // FREE_SEQUENCES for n in counts] for i in range(FREE_SEQUENCES + 1)]
    return [Block(a[0], b[0], a[1], b[1], kind) for a, b in pairwise(cuts) for kind in (0, 1)]


def _without_repeats(part: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return part if part.shape == like.shape else part.unflatten(1, (like.size(1), -1)).sum(2)


def _add_repeats(total: torch.Tensor, part: torch.Tensor) -> None:
    for repeat in part.unflatten(1, (total.size(1), -1)).unbind(2):
        total += repeat


def _empty_sums(query: torch.Tensor) -> torch.Tensor:
    return query.new_empty((*query.shape[:2], aligned(query.size(2))), dtype=_summed_in(query))


def _summed_in(tensor: torch.Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
