"""Dynamic programming over capacity: Bellman's table, and Hirschberg's linear-memory form.

Both are exact when the capacity is at most `resolution` times the weights' common divisor.
Beyond that, weights round up to a grid of `resolution` steps, and the answer is worth at least
any k items that fit in `capacity * (1 - k / resolution)`.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from ._items import Floats, Items, pack
from ._numbers import check_resolution, columns

RESOLUTION = 2**17


def dp(
    weights: Sequence[float],
    values: Sequence[float],
    capacity: float,
    *,
    resolution: int = RESOLUTION,
) -> list[int]:
    """One pass over the items, keeping one bit per item and column."""
    check_resolution(resolution)

    def search(core: Items) -> Iterator[int]:
        sizes, width = columns(core.weights, core.capacity, resolution)
        return _trace(sizes, core.values, width)

    return pack(weights, values, capacity, search)


def hirschberg(
    weights: Sequence[float],
    values: Sequence[float],
    capacity: float,
    *,
    resolution: int = RESOLUTION,
) -> list[int]:
    """About two passes over the items, in memory linear in the number of columns."""
    check_resolution(resolution)

    def search(core: Items) -> Iterator[int]:
        sizes, width = columns(core.weights, core.capacity, resolution)
        return _bisect(sizes, core.values, width, 0)

    return pack(weights, values, capacity, search)


def _trace(sizes: Sequence[int], values: Floats, width: int) -> Iterator[int]:
    """Fill the table, noting where each item helped, then walk the notes backwards."""
    best = np.zeros(width + 1)
    scratch = np.empty(width + 1)
    helped = []
    for size, value in zip(sizes, values, strict=True):
        span = max(width + 1 - size, 0)
        without = best[size:]
        with_item = np.add(best[:span], value, out=scratch[:span])
        helped.append(np.packbits(with_item > without, bitorder="little"))
        np.maximum(without, with_item, out=without)

    room = width
    for i in reversed(range(len(sizes))):
        rest = room - sizes[i]
        if rest >= 0 and int(helped[i][rest // 8]) >> (rest % 8) & 1:
            room = rest
            yield i


def _profile(sizes: Sequence[int], values: Floats, width: int) -> Floats:
    """Returns the best value within each capacity from 0 to `width`."""
    best = np.zeros(width + 1)
    scratch = np.empty(width + 1)
    for size, value in zip(sizes, values, strict=True):
        span = max(width + 1 - size, 0)
        with_item = np.add(best[:span], value, out=scratch[:span])
        np.maximum(best[size:], with_item, out=best[size:])
    return best


def _bisect(sizes: Sequence[int], values: Floats, width: int, first: int) -> Iterator[int]:
    """Find how an optimum divides the capacity between two halves, and solve each half."""
    if sum(sizes) <= width:
        yield from range(first, first + len(sizes))
    elif len(sizes) <= 64:  # The bits of 64 items take no more memory than one row of floats.
        yield from (first + i for i in _trace(sizes, values, width))
    else:
        half = len(sizes) // 2
        head, tail = (sizes[:half], values[:half]), (sizes[half:], values[half:])
        split = int((_profile(*head, width) + _profile(*tail, width)[::-1]).argmax())
        yield from _bisect(*head, split, first)
        yield from _bisect(*tail, width - split, first + half)
