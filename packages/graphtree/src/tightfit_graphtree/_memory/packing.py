"""Gives addresses to blocks whose lifetimes are known, around memory that is taken.

This is dynamic storage allocation, which is NP-hard. Each block goes to the lowest address that is
free for its whole life, and the best of a few orders wins. There is no bound on the waste.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

FOREVER = 2**60
BEYOND = 2**60
"""The address of a segment that does not exist yet, and is as long as needed."""

Range = tuple[int, int]


@dataclass(frozen=True, slots=True)
class Block:
    nbytes: int
    born: int = -FOREVER
    died: int = FOREVER


Placed = tuple[int, Block]

_ORDERS: tuple[Callable[[Block], tuple[int, ...]], ...] = (
    # The preferred order: with the longest-lived blocks lowest, free memory stays in one piece.
    lambda block: (-block.died, block.born),
    lambda block: (-block.nbytes, -block.died),
    lambda block: (-(block.nbytes**2) * (block.died - block.born),),
)


def pack(blocks: Sequence[Block], taken: Sequence[Placed], segments: Iterable[Range]) -> list[int]:
    """Returns each block's address: in a segment if it fits, and otherwise from `BEYOND` up."""
    edges = [0, *(edge for segment in sorted(segments) for edge in segment), BEYOND]
    walls = [(a, Block(b - a)) for a, b in zip(edges[::2], edges[1::2], strict=True)]
    best: tuple[int, list[int]] | None = None
    for order in _ORDERS:
        addresses = _first_fit(blocks, [*walls, *taken], order)
        needed = overflow(zip(addresses, blocks, strict=True))
        if best is None or needed < best[0]:
            best = needed, addresses
        if not needed:
            break
    assert best is not None
    return best[1]


def overflow(placed: Iterable[Placed]) -> int:
    """Returns the size of the segment that must be added for these addresses."""
    return max([0, *(address + block.nbytes - BEYOND for address, block in placed)])


def collides(address: int, block: Block, taken: Iterable[Placed]) -> bool:
    return any(
        start < address + block.nbytes
        and address < start + other.nbytes
        and other.born < block.died
        and block.born < other.died
        for start, other in taken
    )


def merged(ranges: Iterable[Range]) -> list[Range]:
    """Returns the union of `ranges`, as sorted ranges that do not touch."""
    result: list[Range] = []
    for start, stop in sorted(ranges):
        if result and start <= result[-1][1]:
            result[-1] = result[-1][0], max(stop, result[-1][1])
        else:
            result.append((start, stop))
    return result


def _first_fit(
    blocks: Sequence[Block], taken: Sequence[Placed], order: Callable[[Block], tuple[int, ...]]
) -> list[int]:
    table = np.empty((4, len(taken) + len(blocks)), dtype=np.int64)
    for column, (address, block) in enumerate(taken):
        table[:, column] = address, address + block.nbytes, block.born, block.died
    addresses = [0] * len(blocks)
    queue = sorted(range(len(blocks)), key=lambda index: order(blocks[index]))
    for column, index in enumerate(queue, len(taken)):
        block = blocks[index]
        starts, stops, born, died = table[:, :column]
        meets = np.flatnonzero((born < block.died) & (died > block.born))
        meets = meets[np.argsort(starts[meets], kind="stable")]
        floors = np.maximum.accumulate(stops[meets])
        fits = np.flatnonzero(starts[meets][1:] - floors[:-1] >= block.nbytes)
        addresses[index] = address = int(floors[fits[0] if len(fits) else -1])
        table[:, column] = address, address + block.nbytes, block.born, block.died
    return addresses
