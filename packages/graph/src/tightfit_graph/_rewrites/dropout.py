"""Rewrites dropout so that any part of its mask can be computed without the rest.

One random key is drawn for each row and one for each column. An element is kept if a hash of its
two keys reaches a threshold. That takes only pointwise ops, so a tile computes its own part of the
mask, and backward computes the same part again.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import Graph, Node

from tightfit_graph import _torch
from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._rewrites.regions.row_ops import is_one, short_name
from tightfit_graph._rewrites.writer import MOVABLE, Writer, aten, replace_parts

_KEYS = 2**25
"""Keys are the odd numbers below this, as many as a uniform float32 has values."""


def hash_inductors_masks(graph: Graph) -> None:
    """Rewrites each dropout that Inductor has decomposed.

    The hash costs less than Inductor's generator, so this is done for every plan. A seed then gives
    the same masks whatever the budget.
    """
    for draw in [node for node in graph.nodes if short_name(node) == "inductor_random"]:
        *_, kept = steps = _steps_from(draw)
        is_plain = kept.target is aten.gt.Scalar and draw.args[2] == "rand" and not draw.kwargs
        if is_plain and _can_hash(graph, _nodes.value(draw), kept.args[1]):
            _replace_draw(steps)


@contextmanager
def tentatively_hashed(near: Iterable[Node]) -> Iterator[None]:
    """Rewrites the eager dropouts in `near`, and puts back those that no loop has taken in.

    Outside a loop and with no compiler to fuse it, the hash would hold several times the mask.
    """
    dropouts = sorted(node for node in near if _is_eager_dropout(node))
    # Ranks may choose different plans, and must still drop the same elements of a replicated value.
    if dropouts and any(map(_nodes.is_collective, dropouts[0].graph.nodes)):
        dropouts = []
    undos = [_spell_out(dropout) for dropout in dropouts]
    try:
        yield
    finally:
        for undo in undos:
            undo()


def _is_eager_dropout(node: Node) -> bool:
    if node.target is not aten.native_dropout.default:
        return False
    given = _torch.arguments(node)
    return given["train"] is not False and _can_hash(node.graph, _nodes.value(node)[0], given["p"])


def _can_hash(graph: Graph, value: torch.Tensor, rate: Any) -> bool:
    has_columns = value.dim() > 1 and not is_one(value.size(-1))
    is_rate = isinstance(rate, float) and 0 < rate < 1
    return has_columns and is_rate and Writer(graph).can_make(value)


def _steps_from(draw: Node) -> list[Node]:
    """Returns the draw, which is float32, its casts to the dropped value's type, and their user."""
    steps = [draw]
    while len(steps[-1].users) == 1:
        steps.append(user := next(iter(steps[-1].users)))
        is_cast = user.target is _torch.convert_element_type
        if not (is_cast and _nodes.value(user).is_floating_point()):
            break
    return steps


def _replace_draw(steps: list[Node]) -> None:
    draw, *_, kept = steps
    write = Writer(draw.graph)
    write.like(draw, before=draw)

    def uniform(count: Any) -> Node:
        return write(draw.target, [count], *draw.args[1:])

    kept.replace_all_uses_with(_mask(write, uniform, _nodes.value(draw).shape, kept.args[1])[0])
    for node in reversed(steps):
        node.graph.erase_node(node)


def _spell_out(dropout: Node) -> Callable[[], None]:
    """Replaces one dropout, and returns what restores it unless a loop reads its keys."""
    write, given, (value, _) = (
        Writer(dropout.graph),
        _torch.arguments(dropout),
        _nodes.value(dropout),
    )
    write.like(dropout, before=dropout)

    def uniform(count: Any) -> Node:
        drawn = write(aten.rand.default, [count], dtype=torch.float32, device=value.device)
        drawn.meta[MOVABLE] = True
        return drawn

    def dropped(operand: Any) -> Node:
        return write(aten.mul.Tensor, write(aten.mul.Tensor, operand, kept), 1 / (1 - given["p"]))

    kept, row_keys = _mask(write, uniform, value.shape, given["p"])
    result, added = dropped(given["input"]), list(write.added)
    replace_parts(dropout, [result, kept])
    for user in list(kept.users):
        if user.target is aten.native_dropout_backward.default:
            write.like(user, before=user)
            user.replace_all_uses_with(dropped(user.args[0]))
            user.graph.erase_node(user)

    def undo() -> None:
        if any(map(_torch.is_erased, added)) or not set(added).issuperset(row_keys.users):
            return
        write.like(result, before=added[0])
        whole = write(aten.native_dropout.default, added[-2].args[0], given["p"], True)
        for old, new in zip((result, kept), write.parts(whole), strict=True):
            old.replace_all_uses_with(new)
        for node in reversed(added):
            node.graph.erase_node(node)

    return undo


def _mask(
    write: Writer, uniform: Callable[[Any], Node], shape: Any, rate: Any
) -> tuple[Node, Node]:
    """Returns the mask of the elements that are kept, and the keys of its rows."""
    *rows, width = shape
    drawn = uniform(width + math.prod(rows))

    def keys(start: Any, stop: Any) -> Node:
        scaled = write(aten.mul.Tensor, write(aten.slice.Tensor, drawn, 0, start, stop), _KEYS)
        return write(aten.bitwise_or.Scalar, write.cast(scaled, torch.int32), 1)

    row_keys = write(aten.view.default, keys(width, width + math.prod(rows)), [*rows, 1])
    # Both products wrap around. The first is spread evenly, and the second hides its structure.
    product = write(aten.mul.Tensor, row_keys, keys(0, width))
    shifted = write(aten.bitwise_right_shift.Tensor_Scalar, product, 16)
    hashed = write(aten.mul.Tensor, write(aten.bitwise_xor.Tensor, product, shifted), product)
    return write(aten.ge.Scalar, hashed, int(rate * 2**32) - 2**31), row_keys
