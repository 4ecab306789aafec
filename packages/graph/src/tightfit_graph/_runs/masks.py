"""Reads an attention mask, a tile of queries at a time, once for all the layers that use it.

`mask` makes a tile of the additive mask from `operands`, of which the first `tables` are read whole
and the others broadcast against it. What is found goes into two small tensors on the host:

- The *spans* give, for each tile, how many keys at either end none of its queries sees.
- The *blocks* describe the whole mask, if it only pads, packs or sets a window. The first row has
  their count, or 0, and the window. Each other row is a `Block`.
"""

import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch

CAUSAL = -1
"""The value of every span if the mask is plain causal."""
WHOLE = slice(None)

_HIDDEN = -60000.0
"""A bias at or below this gives a key no weight beside a bias of 0. float16's minimum is lower."""
_QUERIES_IN_A_BLOCK = 32
"""The least average length of a block. A mask with shorter blocks is built in tiles instead."""


class Block(NamedTuple):
    """Queries that see one run of keys. Both are numbered through all the rows of the batch."""

    first_query: int
    query_stop: int
    first_key: int
    key_stop: int
    is_causal: int
    """If true, the queries are the keys, and each sees itself and earlier ones in the window."""


class KnownMasks:
    """While this is entered, each mask is read once, however many graphs make it.

    A mask is known by its operands' memory. So `clear` must be called before any of that changes.
    """

    def __init__(self) -> None:
        self._found: dict[Hashable, tuple[list[Any], list[torch.Tensor]]] = {}

    def __enter__(self) -> None:
        self._token = _KNOWN.set(self)

    def __exit__(self, *_: object) -> None:
        _KNOWN.reset(self._token)
        self.clear()

    def clear(self) -> None:
        self._found.clear()

    def get(
        self,
        key: Hashable,
        operands: Sequence[torch.Tensor],
        read: Callable[[], list[torch.Tensor]],
    ) -> list[torch.Tensor]:
        storages = [x.untyped_storage() for x in operands if x.numel() > 1]
        forms = (
            x.item() if x.numel() == 1 else (x.data_ptr(), x.dtype, x.shape, x.stride())
            for x in operands
        )
        held, found = self._found.get(key := (key, *forms), ([], []))
        if not found or any(each() is not own for each, own in zip(held, storages, strict=True)):
            self._found[key] = list(map(weakref.ref, storages)), (found := read())
        return [each.clone() for each in found]


_KNOWN: ContextVar[KnownMasks | None] = ContextVar("tightfit_known_masks", default=None)


def spans_results(
    _: Sequence[torch.Tensor], sizes: Sequence[int], *, tile: int, has_blocks: bool, **__: Any
) -> list[torch.Tensor]:
    batch, queries, _keys = sizes
    room = batch * (queries // _QUERIES_IN_A_BLOCK) if has_blocks else 0
    shapes = ((queries + tile - 1) // tile, 2), (1 + room, len(Block._fields))
    return [torch.empty(shape, dtype=torch.int64, device="cpu") for shape in shapes]


def run_spans(
    mask: Callable[..., Any],
    operands: Sequence[torch.Tensor],
    sizes: Sequence[int],
    **settings: Any,
) -> list[torch.Tensor]:
    read = partial(_read_spans, mask, operands, sizes, **settings)
    known = _KNOWN.get()
    return known.get((mask, *sizes, *settings.items()), operands, read) if known else read()


def _read_spans(
    mask: Callable[..., Any],
    operands: Sequence[torch.Tensor],
    sizes: Sequence[int],
    *,
    tile: int,
    tables: int,
    has_blocks: bool,
) -> list[torch.Tensor]:
    spans, table = spans_results(operands, sizes, tile=tile, has_blocks=has_blocks)
    batch, queries, keys = sizes
    is_causal, ranges = queries == keys, []
    for index, start in enumerate(range(0, queries, tile)):
        bias = mask_tile(mask, operands, tables, slice(start, start + tile), WHOLE)
        bias = bias.expand(-1, -1, min(tile, queries - start), keys)
        is_causal = is_causal and _is_causal(bias, start)
        seen = _seen_keys(bias).cpu().byte()
        spans[index, 0], spans[index, 1] = seen.argmax(), seen.flip(0).argmax()
        if has_blocks:
            ranges.append(_key_ranges(bias).cpu())
            has_blocks = bool(ranges[-1][2].all())
        del bias
    table.zero_()
    if is_causal:
        return [spans.fill_(CAUSAL), table]
    if has_blocks:
        first, stop, _ = torch.cat(ranges, 2).clamp(0, keys).expand(-1, batch, -1)
        blocks, window = _blocks(first, stop, keys, most=len(table) - 1)
        table[: 1 + len(blocks)] = table.new_tensor([(len(blocks), window, 0, 0, 0), *blocks])
    return [spans, table]


def read_blocks(table: torch.Tensor) -> tuple[list[Block], int]:
    """Returns the blocks and the causal window, in keys. A window of 0 is unlimited."""
    count, window = table[0, :2].tolist()
    return [Block(*row) for row in table[1 : 1 + count].tolist()], window


def mask_tile(
    mask: Callable[..., Any],
    operands: Sequence[torch.Tensor],
    tables: int,
    rows: slice,
    keys: slice,
    heads: slice = WHOLE,
) -> torch.Tensor:
    def part(operand: torch.Tensor) -> torch.Tensor:
        operand = operand[(None,) * (4 - operand.dim())] if operand.dim() else operand
        sides = zip(operand.shape, (WHOLE, heads, rows, keys), strict=False)
        return operand[tuple(wanted if side > 1 else WHOLE for side, wanted in sides)]

    made: torch.Tensor = mask(*operands[:tables], *map(part, operands[tables:]))[0]
    return made


def _is_causal(bias: torch.Tensor, start: int) -> bool:
    """True if the bias is 0 for each query's keys up to itself, and hides all later keys."""
    stop = start + bias.size(2)
    near, later = bias[..., start:stop], bias[..., stop:]
    is_past = torch.ones(near.shape[2:], dtype=torch.bool, device=bias.device).tril()
    is_right = torch.where(is_past, near == 0, near <= _HIDDEN).all() & ~bias[..., :start].any()
    return bool(is_right and (not later.numel() or later.amax() <= _HIDDEN))


def _seen_keys(bias: torch.Tensor) -> torch.Tensor:
    """Returns the keys that any query sees. A query hidden from all by finite biases sees all."""
    highest = bias.amax(3)
    sees_all = ((highest <= _HIDDEN / 2) & (highest > -math.inf)).any()
    return ~(bias.amax((0, 1, 2)) <= _HIDDEN) | sees_all


def _key_ranges(bias: torch.Tensor) -> torch.Tensor:
    """Returns each query's first key, its last key plus 1, and whether that describes its row."""
    is_seen, keys = (bias[:, :1] == 0).view(torch.uint8), bias.size(3)
    sees_any, first = is_seen.max(3, keepdim=True)
    stop = (keys - is_seen.flip(3).argmax(3, keepdim=True)) * sees_any
    del is_seen
    at = torch.arange(keys, device=bias.device)
    is_outside = (at < first).logical_or_(at >= stop)
    is_right = bias <= torch.where(sees_any.bool(), _HIDDEN, -math.inf).to(bias.dtype)
    is_right = torch.where(is_outside, is_right, bias == 0, out=is_right)
    return torch.stack([first, stop, is_right.all((1, 3), keepdim=True)])[:, :, 0, :, 0]


def _blocks(
    first: torch.Tensor, stop: torch.Tensor, keys: int, most: int
) -> tuple[list[Block], int]:
    """Returns the blocks and window that give each query these keys, or no blocks if none do."""
    queries = first.size(1)
    at = torch.arange(queries, device="cpu")
    ends_at_itself = (stop == at + 1) & (queries == keys)
    window = int(((stop - first) * ends_at_itself).max())
    document = torch.where(ends_at_itself & (first == at), at, -1).cummax(1).values
    is_causal = ends_at_itself & (document >= 0) & (first == document.maximum(at + 1 - window))
    # A block is a run of queries with one label: its document and -1, or else its keys.
    labels = torch.stack([document.where(is_causal, first), stop.masked_fill(is_causal, -1)], 2)
    is_first = (labels != labels.roll(1, 1)).any(2) | (at == 0)
    starts = is_first.flatten().nonzero()[:, 0].tolist()
    if len(starts) > most:
        return [], 0
    blocks, reached = [], {True: 0, False: 0}
    runs = zip(pairwise([*starts, first.numel()]), labels[is_first].tolist(), strict=True)
    for (start, end), (low, high) in runs:
        base = start // queries * keys
        if high < 0:
            block = Block(start, end, base + low, end, True)
        elif low < high:
            block = Block(start, end, base + low, base + high, False)
        else:
            continue
        # A causal block starts with its document, and two of a kind share no key.
        if block.first_key < reached[high < 0] or (block.is_causal and block.first_key != start):
            return [], 0
        reached[high < 0] = block.key_stop
        blocks.append(block)
    longest = max((b.query_stop - b.first_query for b in blocks if b.is_causal), default=0)
    return blocks, window * (window < longest)
