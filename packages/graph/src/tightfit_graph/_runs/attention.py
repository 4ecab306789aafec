"""Attention over a few heads at a time, with its mask made for a tile of queries at a time.

`mask` makes a tile of the additive mask from `operands`, of which the first `tables` are read whole
and the others broadcast against it. `run_spans` looks at each tile once for all layers.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

Tensors = Sequence[torch.Tensor]
aten = torch.ops.aten

ALIGNMENT = 32
"""CUDA's kernel pads its row sums to this many queries, and wants a mask's rows aligned too."""
_CAUSAL = -1
"""Stands in every span if the mask is plain causal."""
_WIDEST_FLASH = 128
"""Flash attention's backward takes heads of this width on every card."""
_ALL = slice(None)


def spans_results(_: Tensors, sizes: Sequence[int], *, tile: int, **__: Any) -> list[torch.Tensor]:
    return [torch.empty((sizes[0] + tile - 1) // tile, 2, dtype=torch.int64, device="cpu")]


def run_spans(
    mask: Callable[..., Any], operands: Tensors, sizes: Sequence[int], *, tile: int, tables: int
) -> list[torch.Tensor]:
    """For each tile of queries: how many keys at the start, and at the end, none of them sees."""
    (spans,), (queries, keys) = spans_results(operands, sizes, tile=tile), sizes
    is_causal = queries == keys
    for index, start in enumerate(range(0, queries, tile)):
        count = min(tile, queries - start)
        bias = _mask_tile(mask, operands, tables, slice(start, start + tile), _ALL)
        bias = bias.expand(-1, -1, count, keys)
        seen = (bias.amax((0, 1, 2)) != -math.inf).cpu().byte()
        spans[index, 0], spans[index, 1] = seen.argmax(), seen.flip(0).argmax()
        is_causal = is_causal and _is_causal(bias, start)
        del bias
    return [spans.fill_(_CAUSAL) if is_causal else spans]


def _is_causal(bias: torch.Tensor, start: int) -> bool:
    """Whether each query sees the keys up to itself as they are, and no later one."""
    stop, lowest = start + bias.size(2), torch.finfo(bias.dtype).min
    near, later = bias[..., start:stop], bias[..., stop:]
    is_past = torch.ones(near.shape[2:], dtype=torch.bool, device=bias.device).tril()
    is_right = torch.where(is_past, near == 0, near <= lowest).all() & ~bias[..., :start].any()
    return bool(is_right and (not later.numel() or later.amax() <= lowest))


def attention_results(
    tensors: Tensors, _: Sequence[int], *, orders: Sequence[Sequence[int]], **__: Any
) -> list[torch.Tensor]:
    """The output and its row sums; or, with three `orders` of axes, the three gradients."""
    query, key, value = tensors[:3]
    is_backward, output = len(orders) == 3, [*query.shape[:3], value.size(3)]
    shapes = [list(each.shape) for each in (query, key, value)] if is_backward else [output]
    made = [
        torch.empty_permuted(shape, list(order), dtype=query.dtype, device=query.device)
        for shape, order in zip(shapes, orders, strict=True)
    ]
    if is_backward:
        return made
    sums = (*query.shape[:2], _aligned(query.size(2)))
    return [*made, query.new_empty(sums, dtype=_summed_in(query))]


def run_attention(
    mask: Callable[..., Any] | None, tensors: Tensors, sizes: Sequence[int], **settings: Any
) -> list[torch.Tensor]:
    query, key, value, *rest = tensors
    output, sums = attention_results(tensors, sizes, **settings)
    sums.zero_()
    for shared in _key_heads(query, key, settings["heads"]):
        for at, keys, kernel in _calls(mask, rest, query, key, shared, **settings):
            operands = (_repeated(each[:, shared, keys], query[at]) for each in (key, value))
            output[at], part = kernel.forward(query[at], *operands)
            sums[at[:2]].narrow(2, at[2].start, part.size(2)).copy_(part)
            del kernel, part
    return [output, sums]


def run_attention_backward(
    mask: Callable[..., Any] | None, tensors: Tensors, sizes: Sequence[int], **settings: Any
) -> list[torch.Tensor]:
    query, key, value, incoming, output, sums, *rest = tensors
    of_query, *of_shared = results = attention_results(tensors, sizes, **settings)
    for shared in _key_heads(query, key, settings["heads"]):
        totals = [each[:, shared].zero_().to(_summed_in(query)) for each in of_shared]
        for at, keys, kernel in _calls(mask, rest, query, key, shared, **settings):
            operands = (_repeated(each[:, shared, keys], query[at]) for each in (key, value))
            saved = output[at], sums[at[:2]][:, :, at[2].start :]
            of_query[at], *parts = kernel.backward(incoming[at], query[at], *operands, *saved)
            for total in totals:
                _add_repeats(total[:, :, keys], parts.pop(0))
            del kernel, total
        for result in of_shared:
            result[:, shared] = totals.pop(0)
    return results


def _key_heads(query: torch.Tensor, key: torch.Tensor, heads: int) -> list[slice]:
    step = max(heads * key.size(1) // query.size(1), 1)
    return [slice(first, first + step) for first in range(0, key.size(1), step)]


def _calls(
    mask: Callable[..., Any] | None,
    rest: Tensors,
    query: torch.Tensor,
    key: torch.Tensor,
    shared: slice,
    *,
    heads: int,
    tile: int,
    tables: int,
    has_spans: bool,
    is_causal: bool,
    scale: float | None,
    **_: Any,
) -> Iterator[tuple[tuple[slice, slice, slice], slice, "_Kernel"]]:
    """The queries, keys and kernel of each call that reads the `shared` heads of the keys."""
    starts, group = range(0, query.size(2), tile), query.size(1) // key.size(1)
    spans = rest[0].tolist() if has_spans else [[0, 0]] * len(starts)
    for first in range(shared.start * group, shared.stop * group, heads):
        own = slice(first, first + heads)
        if mask is None or spans[0][0] == _CAUSAL:
            whole = _ALL, own, slice(0, None)
            yield whole, _ALL, _Kernel(None, is_causal or mask is not None, scale)
            continue
        for start, (before, after) in zip(starts, spans, strict=True):
            rows, keys = slice(start, start + tile), slice(before, key.size(2) - after)
            place = mask, rest[has_spans:], tables, rows, keys, own
            yield (_ALL, own, rows), keys, _Kernel(_mask_tile(*place), False, scale)


def _mask_tile(
    mask: Callable[..., Any],
    operands: Tensors,
    tables: int,
    rows: slice,
    keys: slice,
    heads: slice = _ALL,
) -> torch.Tensor:
    def part(operand: torch.Tensor) -> torch.Tensor:
        operand = operand[(None,) * (4 - operand.dim())] if operand.dim() else operand
        sides = zip(operand.shape, (_ALL, heads, rows, keys), strict=False)
        return operand[tuple(wanted if side > 1 else _ALL for side, wanted in sides)]

    made: torch.Tensor = mask(*operands[:tables], *map(part, operands[tables:]))[0]
    return made


class _Kernel:
    def __init__(self, bias: torch.Tensor | None, is_causal: bool, scale: float | None) -> None:
        self._bias, self._is_causal, self._scale = bias, is_causal, scale

    def forward(self, *operands: torch.Tensor) -> Any:
        """From the queries, keys and values to the output and its row sums."""
        bias, how = self._bias_for(*operands[:2]), {"is_causal": self._is_causal}
        if operands[0].is_cpu:
            kernel = aten._scaled_dot_product_flash_attention_for_cpu
            return kernel(*operands, attn_mask=bias, scale=self._scale, **how)
        if self._is_flash(operands):
            return aten._scaled_dot_product_flash_attention(*operands, scale=self._scale, **how)[:2]
        kernel = aten._scaled_dot_product_efficient_attention
        return kernel(*operands, bias, True, scale=self._scale, **how)[:2]

    def backward(self, incoming: torch.Tensor, *saved: torch.Tensor) -> Any:
        """`saved` are the forward's operands and results."""
        *operands, output, sums = saved
        (query, key, _), how = operands, {"is_causal": self._is_causal, "scale": self._scale}
        bias, count = self._bias_for(query, key), query.size(2)
        if query.is_cpu:
            kernel = aten._scaled_dot_product_flash_attention_for_cpu_backward
            return kernel(
                incoming, *operands, output, sums[..., :count], 0.0, attn_mask=bias, **how
            )
        # Without dropout no kernel reads its seed and offset.
        if self._is_flash(operands):
            unread = query.new_empty(2, dtype=torch.uint64)
            return aten._scaled_dot_product_flash_attention_backward(
                *(incoming, *operands, output, sums[..., :count].contiguous()),
                *(None, None, count, key.size(2), 0.0, self._is_causal, unread, unread[0]),
                scale=self._scale,
            )
        unread, sums = torch.zeros((), dtype=torch.int64), sums[..., : _aligned(count)].contiguous()
        return aten._scaled_dot_product_efficient_attention_backward(
            *(incoming, *operands, bias, output, sums, unread, unread, 0.0),
            [True, True, True, False],
            **how,
        )[:3]

    def _is_flash(self, operands: Tensors) -> bool:
        cuda, width = torch.backends.cuda, operands[0].size(3)
        if self._bias is not None or width > _WIDEST_FLASH or width % 8:
            return False
        query, key, value = operands
        asked = cuda.SDPAParams(query, key, value, None, 0.0, self._is_causal, False)
        return bool(cuda.can_use_flash_attention(asked))

    def _bias_for(self, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor | None:
        if (bias := self._bias) is None:
            return None
        if not query.is_cpu:
            padded = bias.new_empty((*bias.shape[:3], _aligned(key.size(2))))
            bias = self._bias = padded[..., : key.size(2)].copy_(bias)
        return bias.expand(*query.shape[:3], key.size(2))


def _repeated(shared: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
    """Each head of the keys or values, once for each of its queries' heads."""
    return shared[:, :, None].expand(-1, -1, query.size(1) // shared.size(1), -1, -1).flatten(1, 2)


def _add_repeats(total: torch.Tensor, part: torch.Tensor) -> None:
    for repeat in part.unflatten(1, (total.size(1), -1)).unbind(2):
        total += repeat


def _aligned(count: int) -> int:
    return (count + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT


def _summed_in(tensor: torch.Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
