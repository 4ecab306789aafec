"""Finds the experts of a mixture by their grouped matmuls, and runs them one expert at a time.

The router and its sort stay outside the region, so the routing is fixed once. A tile gathers its
own tokens, and adds its weighted results into theirs.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch.fx import Node

from tightfit_graph import _torch
from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._fx import work as _work
from tightfit_graph._rewrites.dropout import tentatively_hashed
from tightfit_graph._rewrites.grids.axes import BY_EXPERT, EXPERTS, Axes, Labels, is_grouped
from tightfit_graph._rewrites.grids.grid import Grid
from tightfit_graph._rewrites.grids.loop import Request, Tiles, replace
from tightfit_graph._rewrites.grids.routing import combine_in_sorted_order
from tightfit_graph._rewrites.regions import sizing
from tightfit_graph._rewrites.regions.primitives import spell_out
from tightfit_graph._rewrites.regions.row_ops import is_one, kind_of, shape, traced
from tightfit_graph._rewrites.writer import Trial, UnsuitableError, aten, place_of
from tightfit_graph._runs.grid import ROWS


def tile_experts(request: Request) -> bool:
    """Tiles the experts of each layer. Returns True if there are any."""
    graph, is_fine, on_refusal = request.graph, request.is_fine, request.on_refusal
    layers = defaultdict[Any, list[Node]](list)
    for node in _nodes.calls(graph):
        if is_grouped(node) or _nodes.name(node.target) in _work.LOOPED_PRODUCTS:
            layers[node.args[2]].append(node)
    is_done = False
    for ends, products in layers.items():
        if not (tile := _tile(products[0], is_fine)):
            continue
        place, near = place_of(products[0]), _with_sorted_rows(products)
        spell_out(graph, near)
        try:
            if not (request.may_wait or _nodes.value(ends).is_cpu):
                raise UnsuitableError("a CUDA graph cannot wait to learn each expert's rows")
            with tentatively_hashed(near), Trial(graph) as trial:
                roots = [new for node in products for new in _as_plain_products(trial, node)]
                exits = _region(roots, trial).exits()
                combine_in_sorted_order(trial, sorted({x for each in exits.values() for x in each}))
                grid = _region([root for root in roots if root not in trial.unread], trial)
                reasons = list(grid.why_whole(_is_wide))
                replace(grid, Tiles(1, tile, "ends", ends), request)
            is_done = True
        except UnsuitableError as reason:
            on_refusal(f"The experts at {place} stay whole: {reason}.")
            continue
        for why in reasons:
            on_refusal(f"The experts at {place} keep a value for each token and choice: {why}.")
    return is_done


def _tile(first: Node, is_fine: bool) -> int:
    """Returns the most rows in a tile, or 0 if tiles would not pay. Most experts then take one."""
    if list(map(len, map(shape, first.args[:2]))) != [2, 3]:
        return 0
    (rows, narrow), (count, _, width) = (map(traced, shape(each)) for each in first.args[:2])
    row_bytes = max(narrow, width) * _nodes.value(first).element_size()
    if rows * row_bytes < sizing.FINER * sizing.LEAST_BYTES:
        return 0
    least = max(int(narrow * sizing.ROWS_PER_WIDTH), sizing.LEAST_BYTES // row_bytes, 2)
    share = rows * narrow // max(narrow, width) // (sizing.FINER ** (1 + is_fine))
    return int(min(max(min(2 * rows // count, share), least), rows))


def _with_sorted_rows(products: list[Node]) -> set[Node]:
    """Returns the ops between the grouped matmuls, and a few around them."""
    rows = shape(products[0])[0]

    def users(node: Node) -> Iterator[Node]:
        values = _work.tensors(_nodes.value(node))
        has_rows = any(x.dim() and _torch.surely(x.size(0) == rows) for x in values)
        return iter(
            node.users if has_rows and (node in products or kind_of(node) != "product") else ()
        )

    return _nodes.reachable(products, users)


def _as_plain_products(trial: Trial, node: Node) -> Iterator[Node]:
    """Yields the grouped matmuls that an op is, or that stand for it in this trial."""
    if is_grouped(node):
        yield node
        return
    write, (rows, weights, ends, *incoming) = trial.write, node.all_input_nodes
    write.like(node, before=node)
    factors = {node: (rows, weights)}
    if incoming:
        turned = write(aten.permute.default, weights, [0, 2, 1])
        both = (*incoming, turned), (write(aten.permute.default, rows, [1, 0]), *incoming)
        factors = {part: both[part.args[1]] for part in node.users}  # type: ignore[index, misc]
    for old, (left, right) in factors.items():
        new = write(BY_EXPERT, left, right, ends)
        new.meta["val"] = _nodes.value(old)
        trial.swap(old, new, also=[node])
        yield new


def _region(products: list[Node], trial: Trial) -> Grid:
    ends: Any = products[0].args[2]
    axes = Axes({EXPERTS: shape(ends)[0], ROWS: shape(products[0])[0]}, ends)
    grid = Grid(axes, _is_inner, _is_large, ignored=trial.unread)
    for node in products:
        left: Any = node.args[0]
        labels = (ROWS, "") if len(shape(node)) == 2 else ("", ROWS)
        if not (tiling := axes.tiling(node, {left: labels})):
            raise UnsuitableError("does not group the rows of its left operand", node)
        grid.members[node] = tiling
    grid.grow(lambda *_: True)
    return grid


def _is_inner(_: Node, labels: Labels) -> bool:
    return ROWS in labels or EXPERTS in labels


def _is_large(node: Node, labels: Labels) -> bool:
    """True for wide rows, and for weights that are cast or merged, which need not exist whole."""
    is_made = EXPERTS in labels and _nodes.base_of(node).op != "placeholder"
    return is_made or _is_wide(node, labels)


def _is_wide(node: Node, labels: Labels) -> bool:
    """True for a value with several numbers for each sorted row."""
    others = (side for label, side in zip(labels, shape(node), strict=True) if not label)
    return ROWS in labels and not all(map(is_one, others))
