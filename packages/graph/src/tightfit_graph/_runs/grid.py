"""Runs one body over a grid of tiles: a few heads or one expert at a time, and some of the rows.

Each dimension of a tensor has a *label* that says how it is cut. `ROWS` marks queries or routed
tokens, and `KEYS` the keys that a tile can see. Other letters are outer axes, such as the batch,
the heads or the experts, and several of those together are a dimension that merges them.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice, product
from typing import Any

import torch

from tightfit_graph._runs.flash_block import flash_block
from tightfit_graph._runs.masks import CAUSAL, WHOLE

ROWS, KEYS, WIDER = "q", "k", "+"
"""`WIDER` labels a dimension that holds the keys and then a few more columns, such as a sink."""
_KEYS_TOGETHER = 16
"""Keys are skipped in multiples of this, so that a matmul's operands stay aligned."""

Labels = Sequence[str]
Tensors = Sequence[torch.Tensor]


def grid_results(
    tensors: Tensors, sizes: Sequence[int], *, writes: Sequence[Mapping[str, Any]], **_: Any
) -> list[torch.Tensor]:
    """Allocates the results, whose shapes are the first of `sizes`."""
    sides, device = iter(sizes), min(tensors, key=lambda each: each.is_cpu).device
    shapes = [list(islice(sides, len(each["order"]))) for each in writes]
    return [
        torch.empty_permuted(shape, list(each["order"]), dtype=each["dtype"], device=device)
        for shape, each in zip(shapes, writes, strict=True)
    ]


def run_grid(
    body: Callable[..., Tensors],
    tensors: Tensors,
    sizes: Sequence[int],
    *,
    outer: str,
    step: int,
    tile: int,
    guide: str | None,
    flash: Mapping[str, Any] | None,
    reads: Sequence[Mapping[str, Any]],
    writes: Sequence[Mapping[str, Any]],
) -> list[torch.Tensor]:
    """Runs `body` on each tile of the last `len(reads)` tensors, and adds up what it returns.

    After the results' shapes, `sizes` has the `outer` axes, the rows, the keys, and the body's
    other sizes. A tile takes `step` of the last outer axis, one of each other, and at most `tile`
    rows. With a `guide`, the first tensor has the "spans" of a mask or the "ends" of experts' rows.
    `flash` says how flash attention can stand for the tiles, under a plain causal mask or none.
    """
    results = [each.zero_() for each in grid_results(tensors, sizes, writes=writes)]
    rest = sizes[sum(each.dim() for each in results) :]
    counts, (rows, keys, *others) = dict(zip(outer, rest, strict=False)), rest[len(outer) :]
    steps = {axis: step if axis == outer[-1] else 1 for axis in outer}
    table = tensors[0].tolist() if guide else None
    for corner in product(*(range(0, counts[axis], steps[axis]) for axis in outer)):
        block = _Block(dict(zip(outer, corner, strict=True)), counts, steps)
        if guide == "ends":
            tiles = list(_rows_of_expert(table, sum(corner), tile))
        else:
            tiles = list(_rows_with_keys(table, rows, keys, tile))
        operands = list(map(block.cut, tensors[-len(reads) :], reads))
        places = list(map(block.cut, results, writes))
        is_plain = not table or (guide == "spans" and table[0][0] == CAUSAL)
        if flash and is_plain and _add_flash(places, operands, bool(table), **flash):
            continue
        sums = [
            place.float() if each["is_staged"] and len(tiles) > 1 else place
            for place, each in zip(places, writes, strict=True)
        ]
        for at in tiles:
            counted = [max(span.stop - span.start, 2) for span in at.values()]
            parts = (_dense_tile(*each, at) for each in zip(operands, reads, strict=True))
            _add(sums, body(*parts, *counted, *others), writes, at, tensors)
        for place in places:
            place.copy_(sums.pop(0))
    return results


class _Block:
    """One position on the outer axes."""

    def __init__(
        self, starts: Mapping[str, int], counts: Mapping[str, int], steps: Mapping[str, int]
    ) -> None:
        self._starts, self._counts, self._steps = starts, counts, steps

    def cut(self, tensor: torch.Tensor, layout: Mapping[str, Any]) -> torch.Tensor:
        for dim, label in enumerate(layout["labels"]):
            if label and label[0] in self._starts:
                start = 0
                for axis in label:
                    start = start * self._counts[axis] + self._starts[axis]
                tensor = tensor.narrow(dim, start, self._steps[label[-1]])
        return tensor


def _rows_of_expert(ends: Any, expert: int, tile: int) -> Iterator[dict[str, slice]]:
    first, stop = ends[expert - 1] if expert else 0, ends[expert]
    for start in range(first, stop, tile):
        yield {ROWS: slice(start, min(start + tile, stop))}


def _rows_with_keys(spans: Any, rows: int, keys: int, tile: int) -> Iterator[dict[str, slice]]:
    for index, start in enumerate(range(0, rows, tile)):
        stop = min(start + tile, rows)
        before, after = spans[index] if spans else (0, 0)
        first, last = (0, stop) if before == CAUSAL else (before, keys - after)
        first = min(first, keys - 2) // _KEYS_TOGETHER * _KEYS_TOGETHER
        last = min(last + -last % _KEYS_TOGETHER, keys)
        yield {ROWS: slice(start, stop), KEYS: slice(first, last)}


def _dense_tile(tensor: torch.Tensor, layout: Mapping[str, Any], at: Mapping[str, slice]) -> Any:
    """Returns a dense tile. A single row is doubled, since compiled code assumes two or more."""
    labels, order = layout["labels"], layout["order"]
    part = tensor[tuple(at.get(label, WHOLE) for label in labels)]
    if ROWS in labels and _is_single(at):
        part = torch.cat([part, part], labels.index(ROWS))
    if part.permute(order).is_contiguous():
        return part
    dense = torch.empty_permuted(part.shape, order, dtype=part.dtype, device=part.device)
    return dense.copy_(part)


def _add(
    sums: Tensors,
    pieces: Tensors,
    writes: Sequence[Mapping[str, Any]],
    at: Mapping[str, slice],
    tensors: Tensors,
) -> None:
    for total, piece, layout in zip(sums, pieces, writes, strict=True):
        labels, index = layout["labels"], layout["index"]
        if index is not None:
            targets = tensors[index][at[ROWS]]
            total.index_add_(0, targets, piece[: len(targets)].to(total.dtype))
            continue
        place = total[tuple(at.get(label, WHOLE) for label in labels)]
        if not _is_single(at):
            place.add_(piece)
        elif ROWS in labels:
            place.add_(piece.narrow(labels.index(ROWS), 0, 1))
        else:
            place.add_(piece, alpha=0.5)


def _add_flash(
    places: Tensors,
    tensors: Tensors,
    is_causal: bool,
    *,
    scale: float,
    operands: Mapping[str, tuple[int, bool]],
    results: Sequence[tuple[str, bool]],
) -> bool:
    """Runs a block's rows all at once. Returns False if there is no kernel for that."""
    given = {
        name: tensors[i].mT if turned else tensors[i] for name, (i, turned) in operands.items()
    }
    if (made := flash_block(given, is_causal, scale)) is None:
        return False
    for place, (name, is_turned) in zip(places, results, strict=True):
        place.add_((made[name].mT if is_turned else made[name]).view(place.shape))
    return True


def _is_single(at: Mapping[str, slice]) -> bool:
    return bool(at[ROWS].stop - at[ROWS].start == 1)
