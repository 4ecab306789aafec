"""Chooses a tile region's number of tiles. 0 means that tiling would not pay."""

import math
from collections.abc import Collection
from typing import Any

from torch.fx import Node

from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._rewrites.regions.region import Region
from tightfit_graph._rewrites.regions.row_ops import kind_of, shape, traced
from tightfit_graph._rewrites.regions.wide import WIDENING
from tightfit_graph._rewrites.writer import UnsuitableError

FINER = 4
"""How many times more tiles the small form has than the fast form."""
_SHORT_HEAD = 8
"""Tiles that a head may have however few its rows are, since it is often most of the peak."""
_LEAST_ROWS = 2
"""The fewest rows in a tile. Torch specializes a size of 1, and a tile must stay a matrix."""
LEAST_BYTES = 2**17
"""The fewest bytes of a tile's widest value. Below this, call overhead outweighs the work."""
ROWS_PER_WIDTH = 0.25
"""With fewer rows than this share of its narrow side, a product mostly waits for its weight."""
_LONG = 2
"""With fewer rows than this many times the narrow side, the weights outweigh what tiles save."""
_WORTH_A_LOOP = 3
"""A narrow region's inner values must together be this many times as large as its rows."""


def for_head(root: Node, is_fine: bool) -> int:
    """Returns a power of two. Tiles below half the weight's size add traffic and save little."""
    rows, narrow, width = _sides(root)
    tiles = min(max(_power(2 * rows // narrow), 2), _SHORT_HEAD) * (FINER if is_fine else 1)
    if is_fine:
        tiles = max(tiles, 2 * _tiles(root, narrow, width // narrow, is_fine=False))
    while tiles * _LEAST_ROWS > rows:
        tiles //= 2
    if tiles < 2:
        raise UnsuitableError("it has too few rows")
    return max(tiles, _tiles(root, narrow, width // narrow, is_fine))


def rows_for_gathered(head: Region) -> int:
    """Returns the rows in a tile of a head whose root gathers its logits, or 0 if it is no head.

    Every rank must arrive at the same number. So it depends neither on the rows nor on the shard.
    """
    narrow = max((_sides(node)[1] for node in head.frames if kind_of(node) == "product"), default=0)
    is_wide = 0 < WIDENING * narrow <= traced(shape(head.root)[-1])
    return _power(math.ceil(_least_rows(head.root, narrow))) if is_wide else 0


def for_mlp(root: Node, is_fine: bool) -> int:
    """Returns enough tiles to make a wide tile as small as the narrow input, or a quarter of it."""
    rows, narrow, width = _sides(root)
    return _tiles(root, narrow, -(-width // narrow), is_fine) if rows >= _LONG * narrow else 0


def for_narrow(region: Region, fused: Collection[str]) -> int:
    members = [n for n in region.members if n in region.frames and not _nodes.is_view(n)]
    widest = max(members, key=_bytes, default=region.root)
    width, rows = traced(shape(widest)[-1]), traced(region.rows)
    stored = [node for node in members if node.name not in fused]
    inner = sum(map(_bytes, stored)) // max(_bytes(region.root), _bytes(widest) // 2, 1)
    if inner <= _WORTH_A_LOOP or rows < _LONG * min(width, traced(shape(region.root)[-1])):
        return 0
    return _tiles(widest, width, inner // 2, is_fine=True)


def is_adapter(root: Node) -> bool:
    """True if the matmul widens what another has just narrowed, as a LoRA adapter does."""
    source: Any = root.args[-2]
    while kind_of(source) in ("reshape", "map") and len(source.all_input_nodes) == 1:
        source = source.all_input_nodes[0]
    return kind_of(source) == "product"


def is_smaller_late(head: Region) -> bool:
    """True if computing the head's gradients in forward would hold more memory than in backward.

    Forward holds a weight's gradient twice. Backward needs a copy of each weight that eager's
    backward does not read, such as a teacher's, since that weight may change in between.
    """
    rows, narrow, _ = _sides(head.root)
    ends = [node for node in head.ends if kind_of(node) == "product"]
    gradient = max((math.prod(map(traced, shape(node))) for node in ends), default=0)
    weights = {_nodes.base_of(node.args[-1]) for node in head.frames if kind_of(node) == "product"}
    copied = weights - {_nodes.base_of(node.args[-1]) for node in ends}
    return gradient > max(rows * narrow, sum(math.prod(map(traced, shape(n))) for n in copied))


def _tiles(wide: Node, narrow: int, wanted: int, is_fine: bool) -> int:
    rows = math.prod(map(traced, shape(wide)[:-1]))
    most = _power(int(rows / _least_rows(wide, narrow)) + 1) // 2
    tiles = min(_power(wanted) * FINER, most) if is_fine else min(_power(wanted), most)
    return tiles if tiles > 1 else 0


def _least_rows(wide: Node, narrow: int) -> float:
    row_bytes: int = max(traced(shape(wide)[-1]) * _nodes.value(wide).element_size(), 1)
    return max(narrow * ROWS_PER_WIDTH, LEAST_BYTES / row_bytes, _LEAST_ROWS)


def _sides(product: Node) -> tuple[int, int, int]:
    *rows, narrow = map(traced, shape(product.args[-2]))
    return math.prod(rows), narrow, traced(shape(product)[-1])


def _bytes(node: Node) -> int:
    return int(math.prod(map(traced, shape(node))) * _nodes.value(node).element_size())


def _power(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
