"""Treats the all-gather of a matrix that is split by columns as one op, which works row by row.

DTensor traces it as a pad, an all-gather along the first dimension, a wait, a split and a `cat`.
"""

from typing import Any

import torch
from torch.fx import Graph, Node

from tightfit_graph import _torch
from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._rewrites.writer import Writer, aten


def _gathered(shard: torch.Tensor, width: int, ranks: int, _: str) -> torch.Tensor:
    return shard.new_empty((*shard.shape[:-1], ranks * width))


_SCHEMA = "(Tensor shard, int width, int ranks, str group_name) -> Tensor"
GATHER_COLUMNS = _torch.plain_op("gather_columns", _SCHEMA, None, _gathered)
"""Joins each rank's shard, padded to `width` columns. It exists only during a rewrite."""


def joins(graph: Graph) -> list[Node]:
    """Returns each `cat` that ends a gather of columns in forward."""
    cats = graph.find_nodes(op="call_function", target=aten.cat.default)
    return [node for node in cats if _torch.traced_side(node) != "backward" and _steps(node)]


def as_one_op(join: Node) -> Node:
    """Replaces the ops that end in `join` by one call of `GATHER_COLUMNS`, and returns it."""
    steps, write = _steps(join), Writer(join.graph)
    shard, ranks, group = steps[0].args
    width = _nodes.value(join).size(-1) // ranks
    if shard.target is aten.constant_pad_nd.default and _pads_columns(shard):
        shard = shard.args[0]
    write.like(join, before=join)
    join.replace_all_uses_with(merged := write(GATHER_COLUMNS, shard, width, ranks, group))
    write.erase_unread([*steps, join])
    return merged


def spell_out_gathers(graph: Graph) -> None:
    """Replaces each call of `GATHER_COLUMNS` that no loop has taken in."""
    write = Writer(graph)
    for node in graph.find_nodes(op="call_function", target=GATHER_COLUMNS):
        write.like(node, before=node)
        node.replace_all_uses_with(write_gather(write, *node.args))
        graph.erase_node(node)


def write_gather(write: Writer, shard: Node, width: int, ranks: int, group: str) -> Node:
    """Adds the ops that `GATHER_COLUMNS` stands for, and returns their result."""
    *rows, own = _nodes.value(shard).shape
    if own != width:
        shard = write(aten.constant_pad_nd.default, shard, [0, width - own])
    stacked = write(_torch.collective("all_gather_into_tensor"), shard, ranks, group)
    stacked = write.reshape(write(_torch.collective("wait_tensor"), stacked), [ranks, *rows, width])
    beside = write(aten.permute.default, stacked, [*range(1, len(rows) + 1), 0, len(rows) + 1])
    return write.reshape(beside, [*rows, ranks * width])


def _steps(join: Node) -> list[Any]:
    """Returns the ops from an all-gather to the parts of `join`, if they only gather columns."""
    given, whole = _torch.arguments(join), _nodes.value(join)
    parts: list[Any] = list(given["tensors"])
    split = parts[0].args[0] if _nodes.is_getitem(parts[0]) else None
    if split is None or _nodes.name(split.target) != "aten.split":
        return []
    steps = [split.args[0], split, *parts]
    while _nodes.is_wait(steps[0]):
        steps.insert(0, steps[0].args[0])
    launch, readers = steps[0], {user for node in steps for user in node.users}
    is_gather = (
        _nodes.name(launch.target) == "_c10d_functional.all_gather_into_tensor"
        and _nodes.group_name(launch) is not None
        and _torch.arguments(split)["dim"] == 0
        and len(_nodes.value(split)) == launch.args[1]
        and [part.args for part in parts] == [(split, i) for i in range(launch.args[1])]
        and all(map(_nodes.is_size_query, readers - {*steps, join}))
    )
    is_of_columns = whole.dim() > 1 and given["dim"] in (-1, whole.dim() - 1)
    return steps if is_gather and is_of_columns and isinstance(whole.size(-1), int) else []


def _pads_columns(pad: Node) -> bool:
    given = _torch.arguments(pad)
    before, after, *others = given["pad"]
    return given["value"] == 0 and not any([before, *others]) and _torch.surely(after >= 0)
