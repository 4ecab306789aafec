"""Finds the mask of attention that is spelled out, and proves that hidden keys can be skipped.

At a hidden key, a masked score is very *low*, so its exponential is *zero*, and so is each product
of that. Keys may be skipped if every op that combines them sees only such values there.
"""

import math
from typing import Any, Literal

from torch.fx import Node

from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._rewrites.grids.axes import Labels, Tiling, added_rows, tensors_read
from tightfit_graph._rewrites.grids.grid import Grid, is_cast, linear_operand
from tightfit_graph._rewrites.regions import row_ops as ops
from tightfit_graph._rewrites.regions.row_ops import kind_of, shape, short_name
from tightfit_graph._rewrites.writer import Writer, aten, same_shape
from tightfit_graph._runs.grid import KEYS, WIDER

_MASKING = ("add", "sub", "rsub", "where", "masked_fill", "baddbmm", "fma", "minimum")
_State = Literal["low", "zero", "tested"] | None
"""What a value is at hidden keys. It is "tested" if it says whether a low value is -inf."""


def masking(scores: Node, products: set[Node]) -> list[tuple[Node, Node]]:
    """Returns the ops that add to or fill the scores just before the softmax, the last first.

    Each comes with its operand that holds the scores, which is one of `products`.
    """
    found: list[tuple[Node, Node]] = []
    while len(sources := [x for x in tensors_read(scores) if x in products]) == 1:
        name, (source,) = short_name(scores), sources
        is_fill = name in ("where", "masked_fill") and source is not scores.args[name != "where"]
        is_sum = (name == "add" or (name, scores.args[0]) == ("sub", source)) and not scores.kwargs
        is_alike = same_shape(shape(scores), shape(source))
        is_neutral = is_cast(scores) or kind_of(scores) in ("reshape", "join")
        if (is_fill or is_sum) and is_alike:
            found.append((scores, source))
        elif not is_neutral or (found and not is_alike):
            break
        scores = source
    return found


def has_other_mask(scores: Node, products: set[Node]) -> bool:
    """True if something is added to or filled into these scores, which may hide keys too."""
    earlier = _nodes.reachable([scores], lambda node: products.intersection(node.all_input_nodes))
    return any(short_name(node) in _MASKING for node in earlier)


def additive_mask(write: Writer, steps: list[tuple[Node, Node]]) -> Node:
    """Returns what `masking`'s ops make of scores that are all zero."""
    mask: Any = None
    for node, source in reversed(steps):
        args: list[Any] = list(node.args)
        if short_name(node) == "add" and mask is None and all(map(_nodes.is_tensor, args)):
            mask = args[args[0] is source]
            continue
        mask = write.full([], 0, node) if mask is None else mask
        args = [mask if each is source else each for each in args]
        if short_name(node) == "masked_fill":
            fill = args[2] if isinstance(args[2], Node) else write.full([], args[2], node)
            mask = write(aten.where.self, args[1], fill, mask)
        else:
            mask = write(node.target, *args)
    return mask  # type: ignore[no-any-return]


def can_skip_keys(grid: Grid) -> bool:
    """True if leaving out the keys that the root's mask hides changes none of the exits."""
    states: dict[Node, _State] = {grid.root: "low"}
    exits = grid.exits()
    if any(_combines_keys(node, tiling) for node, _, tiling in grid.operands() if tiling):
        return False
    for node in sorted(grid.members.keys() - states.keys()):
        tiling = grid.members[node]
        keyed = [each for each in tensors_read(node) if _has_keys(tiling[each])]
        states |= {each: "zero" for each in tensors_read(node) if ops.is_zeros(each)}
        if _has_keys(tiling[node]):
            states[node] = _state(node, keyed, states)
            if kind_of(node) in ("along", None) and not added_rows(node) and not states[node]:
                return False
        elif keyed and not _ignores_hidden(node, [states.get(each) for each in keyed]):
            return False
        # A position among a tile's keys means nothing outside the tile.
        is_position = short_name(node) == "argmax" and keyed
        if is_position and (node in exits or any(short_name(x) != "scatter" for x in node.users)):
            return False
    edges = [*(grid.labels(node) for node in exits), *(labels for _, labels in grid.entries())]
    are_zero = (states.get(node) == "zero" for node in exits if _has_keys(grid.labels(node)))
    return all(are_zero) and not any(WIDER in labels for labels in edges)


def _combines_keys(node: Node, tiling: Tiling) -> bool:
    """True if one element of the op's result may depend on several keys of an operand."""
    if not any(_has_keys(tiling[each]) for each in tensors_read(node)):
        return False
    if short_name(node) == "gather":
        return _has_keys(tiling[node.all_input_nodes[0]])
    is_along = kind_of(node) == "along" or short_name(node) == "_safe_softmax"
    return is_along or not _has_keys(tiling[node])


def _has_keys(labels: Labels) -> bool:
    return KEYS in labels or WIDER in labels


def _state(node: Node, keyed: list[Node], states: dict[Node, _State]) -> _State:
    name, kind = short_name(node), kind_of(node)
    given = [states.get(each) if isinstance(each, Node) else None for each in node.args]
    given += [None, None]
    is_zero = [state == "zero" for state in given]
    is_moved = kind in ("reshape", "permute", "slice", "join") or name == "expand"
    if is_moved or is_cast(node):
        return states.get(keyed[0]) if len(keyed) == 1 else None
    if name in ("exp", "_softmax", "_safe_softmax"):
        return "zero" if given[0] == "low" else None
    if name == "sub" and given[0] == "low" and _is_highest(node.args[1], states):
        return "low"
    if (name, given[0]) == ("logical_not", "tested"):
        return "tested"
    if (name, given[0]) == ("eq", "low") and node.args[1] == -math.inf:
        return "tested"
    if name == "scatter":
        return "zero" if is_zero[0] and short_name(node.all_input_nodes[1]) == "argmax" else None
    vanishes = {
        "mul": is_zero[0] or is_zero[1],
        "bmm": any(states.get(each) == "zero" for each in keyed),
        "fma": (is_zero[0] or is_zero[1]) and is_zero[2],
        "_softmax_backward_data": is_zero[1],
        "where": is_zero[1] and is_zero[2],
        **dict.fromkeys(("add", "sub", "slice_scatter"), is_zero[0] and is_zero[1]),
        **dict.fromkeys(("div", "neg", "slice_backward"), is_zero[0]),
    }
    is_chain_rule = name.endswith("_backward") and kind == "map" and is_zero[0]
    source = linear_operand(node)
    is_linear = source is not None and states.get(source) == "zero"
    return "zero" if vanishes.get(name) or is_chain_rule or is_linear else None


def _is_highest(node: Any, states: dict[Node, _State]) -> bool:
    """True for the largest or the log-sum-exp of each row of masked scores."""
    node = _nodes.base_of(node) if isinstance(node, Node) else None
    is_named = node is not None and short_name(node) in ("amax", "logsumexp")
    return is_named and states.get(node.args[0]) == "low"


def _ignores_hidden(node: Node, states: list[_State]) -> bool:
    """True if an op whose result has no keys gives the same without the hidden ones."""
    name = short_name(node)
    if name in ("amax", "argmax", "logsumexp"):
        return states == ["low"]
    if name in ("sum", "bmm") or added_rows(node):
        rows = added_rows(node)
        return "zero" in states and (rows is None or states.count("zero") == 1)
    return name == "slice" or (name, states) == ("any", ["tested"])
