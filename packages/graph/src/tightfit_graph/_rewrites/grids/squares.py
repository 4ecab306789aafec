"""Finds attention that is written as matrix products and a softmax, and tiles its queries.

A region starts at the masked scores, and holds all that follows from them and still has a value for
each query and key: the softmax, dropout, and their gradients. Whatever else such values are made
from, such as the product of queries and keys, a soft cap, a mask or a bias, each tile computes too.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.fx import Graph, Node

from tightfit_graph import _torch
from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._fx import work as _work
from tightfit_graph._rewrites.dropout import tentatively_hashed
from tightfit_graph._rewrites.grids import hidden
from tightfit_graph._rewrites.grids.axes import Axes, Labels, Tiling, added_rows
from tightfit_graph._rewrites.grids.grid import Grid, linear_operand
from tightfit_graph._rewrites.grids.loop import Request, Tiles, replace
from tightfit_graph._rewrites.masks import MaskSpans, read_mask
from tightfit_graph._rewrites.regions import row_ops as ops
from tightfit_graph._rewrites.regions.primitives import spell_out
from tightfit_graph._rewrites.regions.row_ops import is_one, shape, short_name, traced
from tightfit_graph._rewrites.regions.sizing import FINER, LEAST_BYTES
from tightfit_graph._rewrites.writer import UnsuitableError, Writer, aten, place_of, same_shape
from tightfit_graph._runs.grid import KEYS, ROWS, WIDER

_SOFTMAXES = ("_softmax", "_safe_softmax", "amax", "max", "logsumexp")
_OUTER = "abcd"
_LEAST_KEYS = 128
"""With fewer keys or queries than this, or than twice a head's width, tiles would save little."""
_LEAST_QUERIES, _MOST_SKIPPING = 32, 1024
"""The fewest queries in a tile, and the most in one that skips keys."""
_SKIPPING_TILES = 8
"""With this many tiles of queries, a causal mask leaves 9/16 of the work."""


@dataclass(frozen=True)
class _Attention:
    root: Node
    steps: list[tuple[Node, Node]]
    """The ops that mask the scores, as `hidden.masking` gives them, if they are the only ones."""
    width: int
    """The width of a head."""


def tile_squares(request: Request) -> bool:
    """Tiles each attention that is spelled out. Returns True if there is any.

    Only fine tiles look up a trained position bias for themselves, which is slower than sharing it.
    """
    graph, is_fine, on_refusal = request.graph, request.is_fine, request.on_refusal
    found = list(_attentions(graph))
    if not found:
        return False
    spell_out(graph, set().union(*(_squares_after(each.root) for each in found)))
    if is_fine:
        _sum_tables_apart(graph, _shared(found))
    shared, spans, is_done = _shared(found), MaskSpans(), False
    for attention in found:
        place = place_of(attention.root)
        try:
            with tentatively_hashed(_squares_after(attention.root)):
                grid = _region(attention.root, shared, is_fine)
                reasons = list(grid.why_whole(lambda _, x: _has_both(x))) if is_fine else []
                tiles = _tiles(attention, grid, spans if request.may_wait else None, is_fine)
                replace(grid, tiles, request)
            is_done = True
        except UnsuitableError as reason:
            on_refusal(f"The attention at {place} stays whole: {reason}.")
            continue
        for why in reasons:
            on_refusal(f"The attention at {place} keeps a value for each query and key: {why}.")
    return is_done


def _attentions(graph: Graph) -> Iterator[_Attention]:
    widths: dict[Node, int] = {}  # for each value that is made from a product of queries and keys
    covered: set[Node] = set()
    for node in _nodes.calls(graph):
        if _torch.traced_side(node) == "backward" or node in covered:
            continue
        name, source = short_name(node), next(iter(node.all_input_nodes), node)
        if name in ("bmm", "baddbmm") and _is_long(node):
            widths[node] = traced(shape(node.args[-1])[1])
        elif name in _SOFTMAXES and source in widths and ops.dims(node) == {-1}:
            steps = hidden.masking(source, set(widths))
            root = steps[0][0] if steps else source
            steps = [] if steps and hidden.has_other_mask(steps[-1][1], set(widths)) else steps
            covered |= _squares_after(root)
            if 3 <= len(shape(root)) <= len(_OUTER) + 2:
                yield _Attention(root, steps, widths[source])
        elif (known := widths.keys() & node.all_input_nodes) and not _work.flops(node):
            widths |= {node: max(widths[each] for each in known)} if _is_square(node) else {}


def _is_long(product: Node) -> bool:
    batch, queries, keys = map(traced, shape(product))
    is_large = batch * queries * keys * _nodes.value(product).element_size() >= FINER * LEAST_BYTES
    width = traced(shape(product.args[-1])[1])
    return is_large and min(queries, keys) >= _LEAST_KEYS and keys >= 2 * width


def _is_square(node: Node) -> bool:
    """True if the node's value, or the first of its values, has two long dimensions."""
    value = _nodes.value(node)
    value = value[0] if isinstance(value, tuple | list) and value else value
    sides = sorted(map(traced, getattr(value, "shape", ())))
    return len(sides) > 1 and sides[-2] >= _LEAST_KEYS


def _squares_after(root: Node) -> set[Node]:
    """Returns the ops that follow from the scores, up to the matmuls that read them."""

    def users(node: Node) -> Iterator[Node]:
        is_last = node is not root and short_name(node) in ("bmm", "mm")
        return iter(node.users if _is_square(node) and not is_last else ())

    return _nodes.reachable([root], users)


def _shared(attentions: list[_Attention]) -> set[Node]:
    """Returns the ops that follow from several attentions, such as the sum for a shared bias."""
    counts = Counter(node for each in attentions for node in _squares_after(each.root))
    return {node for node, count in counts.items() if count > 1}


def _sum_tables_apart(graph: Graph, shared: set[Node]) -> None:
    """Gives each layer its own gradient of a shared bias's table, so no square sum is needed."""
    write, pending = Writer(graph), [node for node in sorted(shared) if added_rows(node)]
    for table in pending:
        path = [table]
        while (source := linear_operand(path[-1])) and len(source.users) == 1:
            path.append(source)
        total, *chain = reversed(path)
        terms = total.all_input_nodes
        if total.target is not aten.add.Tensor or total.kwargs or len(terms) != 2:
            continue
        if not all(same_shape(shape(term), shape(total)) for term in terms):
            continue
        tables = []
        for term in terms:
            old, new = total, term
            for node in chain:
                write.like(node, before=table)
                if ops.kind_of(node) == "reshape":
                    old, new = node, write.reshape(new, shape(node))
                    continue
                args = _torch.tree_map(
                    lambda x, old=old, new=new: new if x is old else x, node.args
                )
                old, new = node, write(node.target, *args, **node.kwargs)
            tables.append(new)
        table.replace_all_uses_with(write(aten.add.Tensor, *tables))
        for node in path:
            graph.erase_node(node)
        pending += tables


def _region(root: Node, shared: set[Node], looks_up: bool) -> Grid:
    *outer, queries, keys = shape(root)
    labels = tuple("" if is_one(side) else axis for axis, side in zip(_OUTER, outer, strict=False))
    sizes = {axis: side for axis, side in zip(labels, outer, strict=True) if axis}
    axes = Axes(sizes | {ROWS: queries, KEYS: keys})

    def is_large(node: Node, labels: Labels) -> bool:
        is_allowed = node not in shared and (looks_up or short_name(node) != "embedding")
        is_statistic = _is_inner(node, labels) and _is_of_squares(node)
        return is_allowed and (_has_both(labels) or is_statistic)

    def may_join(node: Node, tiling: Tiling) -> bool:
        if node in shared or (added_rows(node) and not looks_up):
            return False
        is_product = short_name(node) == "bmm" or bool(added_rows(node))
        return is_product or _is_inner(node, tiling[node]) or short_name(node) == "sum"

    grid = Grid(axes, _is_inner, is_large)
    tiling = axes.tiling(root, {root: (*labels, ROWS, KEYS)})
    if tiling is None:
        raise UnsuitableError("cannot run on some of the queries", root)
    grid.members[root] = tiling
    grid.grow(may_join)
    if not any(short_name(node) == "bmm" for node in grid.ends):
        readers = (user for users in grid.exits().values() for user in users)
        raise UnsuitableError("needs all the queries at once", min(readers, default=root))
    return grid


def _is_of_squares(node: Node) -> bool:
    """True for a reduction of a square value, and for what is computed from one by rows."""
    if ops.kind_of(node) == "reduce":
        return _is_square(node.all_input_nodes[0])
    is_by_rows = ops.kind_of(node) in ("map", "reshape") and same_shape(shape(node)[-1:], [1])
    return is_by_rows and any(map(_is_of_squares, node.all_input_nodes))


def _has_both(labels: Labels) -> bool:
    return ROWS in labels and (KEYS in labels or WIDER in labels)


def _is_inner(node: Node, labels: Labels) -> bool:
    """True for a value for each query and key, or one number for each query."""
    is_thin = all(label or is_one(side) for label, side in zip(labels, shape(node), strict=True))
    return _has_both(labels) or (ROWS in labels and is_thin and short_name(node) != "bmm")


def _tiles(attention: _Attention, grid: Grid, spans: MaskSpans | None, is_fine: bool) -> Tiles:
    """Returns tiles of scores that are as large as all the queries, or a quarter of that."""
    *outer, queries, keys = map(traced, shape(grid.root))
    elements = math.prod(outer) * queries * attention.width // (FINER if is_fine else 1)
    elements = max(elements, LEAST_BYTES // _nodes.value(grid.root).element_size())
    write = Writer(grid.root.graph)
    write.like(grid.root, before=grid.root)
    mask = _readable_mask(write, attention, grid) if spans else None
    most = min(max(queries // _SKIPPING_TILES, _LEAST_KEYS), _MOST_SKIPPING) if mask else queries
    tile = min(max(elements // keys // _LEAST_QUERIES, 1) * _LEAST_QUERIES, most, queries)
    heads = grid.axes.sizes[grid.axes.outer[-1]] if grid.axes.outer else 1
    steps = range(1, max(min(elements // (tile * keys), traced(heads)), 1) + 1)
    step = max(filter(partial(_divides, heads), steps))
    if not (mask and spans):
        return Tiles(step, tile, masking=None if attention.steps else [])
    sizes = [shape(grid.root)[i] for i in (0, 2, 3)]
    table, _ = spans.of(write, mask, sizes, tile, has_blocks=False)
    is_causal = any(short_name(x) in ("le", "lt", "ge", "gt") for x in mask.function.graph.nodes)
    return Tiles(step, tile, "spans", table, attention.steps, is_causal)


def _divides(count: Any, step: int) -> bool:
    return _torch.surely(count % step == 0)


def _readable_mask(write: Writer, attention: _Attention, grid: Grid) -> Any:
    """Returns the mask, if hidden keys can be skipped and reading it builds nothing square."""
    if not attention.steps or len(shape(grid.root)) != 4 or not hidden.can_skip_keys(grid):
        return None
    mask = read_mask(hidden.additive_mask(write, attention.steps))
    whole = {node for node, labels in grid.entries() if _has_both(labels)}
    squares = (_nodes.base_of(part) for part in mask.parts if _is_square(part))
    is_readable = {*squares} <= {*map(_nodes.base_of, whole)}
    return mask if is_readable and any(map(shape, mask.parts)) else None
