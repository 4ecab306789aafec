"""Adds an embedding's gradient straight into another gradient of the same table.

Left alone, a tied table's gradient takes three times its size: the two terms and their sum.
"""

import math
from typing import Any

import torch
from torch.fx import Graph, Node

from tightfit_graph import _torch
from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._fx.programs import program_of
from tightfit_graph._rewrites.regions import row_ops as ops
from tightfit_graph._rewrites.writer import Writer, aten, same_shape

_FEW_ROWS = 3
"""Table rows needed per index. A float32 sum of a 16-bit row takes five, and saves two tables."""


def sum_in_place(graph: Graph) -> None:
    write = Writer(graph)
    late = _nodes.with_descendants(filter(_nodes.is_backward_input, graph.nodes))
    for node in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        terms: Any = node.args
        if node.kwargs or not all(_is_alike(term, node) for term in terms):
            continue
        for dense, sparse in (terms, terms[::-1]):
            sparse = _before_cast(sparse)
            if dense in late and _is_spare(dense) and _is_lookup_gradient(sparse, dense):
                write.like(node, before=node)
                (index,), rows = _rows(write, sparse)
                if _is_short(dense):
                    index, rows = _merged(write, index, rows, dense)
                total = write(aten.index_put_.default, dense, [index], rows, True)
                node.replace_all_uses_with(total)
                graph.erase_node(node)
                late.add(total)
                break


def _before_cast(node: Node) -> Node:
    """Returns the node before a cast to 16 bits. Inductor sums a table's gradient in float32."""
    is_narrowed = node.target is _torch.convert_element_type and _is_short(node)
    return node.all_input_nodes[0] if is_narrowed else node


def _is_alike(term: Any, total: Node) -> bool:
    if not _nodes.is_tensor(term) or len(term.users) > 1 or len(ops.shape(term)) != 2:
        return False
    one, other = _nodes.value(term), _nodes.value(total)
    is_laid_alike = same_shape([*one.shape, *one.stride()], [*other.shape, *other.stride()])
    return is_laid_alike and (one.dtype, one.device) == (other.dtype, other.device)


def _is_spare(node: Node) -> bool:
    """True if the node may be overwritten: the backward creates it, and nothing else aliases it."""
    if len(node.users) > 1:
        return False
    if not ops.short_name(node):
        return _nodes.is_getitem(node) and program_of(node.all_input_nodes[0]) is not None
    is_alias = _nodes.is_view(node) or bool(_torch.written(node))
    return not is_alias or _is_spare(node.all_input_nodes[0])


def _is_lookup_gradient(node: Node, table: Node) -> bool:
    if not ops.short_name(node):
        return False
    name, given = ops.short_name(node), _torch.arguments(node)
    if name == "embedding_dense_backward":
        return not given["scale_grad_by_freq"] and _saves(given["indices"], table)
    if name == "_unsafe_masked_index_put_accumulate" or (
        name in ("index_put", "_unsafe_index_put") and given["accumulate"]
    ):
        indices = given["indices"]
        is_lookup = len(indices) == 1 and _nodes.value(indices[0]).dtype != torch.bool
        return is_lookup and ops.is_zeros(given["self"]) and _saves(indices[0], table)
    return False


def _is_short(node: Node) -> bool:
    return bool(_nodes.value(node).element_size() < torch.float32.itemsize)


def _saves(index: Node, table: Node) -> bool:
    count = math.prod(map(_torch.traced_size, ops.shape(index)))
    return not _is_short(table) or count * _FEW_ROWS <= _torch.traced_size(ops.shape(table)[0])


def _merged(write: Writer, index: Node, rows: Node, table: Node) -> tuple[Node, Node]:
    """Sums the rows of equal index in float32 into the first of them, and zeroes the others.

    Each 16-bit addition to the table would round the whole sum.
    """
    (height, width), count = ops.shape(table), math.prod(ops.shape(index))
    rows = write(aten.expand.default, rows, [*ops.shape(index), width])
    rows = write.cast(write.reshape(rows, [count, width]), torch.float32)
    index = write.cast(write.reshape(index, [count]), torch.int64)
    index = write(aten.remainder.Scalar, index, height)
    places = write(aten.cumsum.default, write.full([count], 1, index), 0)
    places = write(aten.sub.Tensor, places, 1)
    first = write(
        aten.scatter_reduce.two,
        write.full([height], 0, index),
        *(0, index, places, "amin"),
        include_self=False,
    )
    first = write(aten.index.Tensor, first, [index])
    sums = write(aten.index_put_.default, write.full([count, width], 0, rows), [first], rows, True)
    return index, write.cast(sums, _nodes.value(table).dtype)


def _rows(write: Writer, sparse: Node) -> tuple[list[Node], Node]:
    """Returns the indices and the rows that an embedding's gradient accumulates."""
    given = _torch.arguments(sparse)
    if "padding_idx" in given:
        index, rows = given["indices"], given["grad_output"]
        counts = write(aten.ne.Scalar, index, given["padding_idx"])
        counts = write(aten.unsqueeze.default, counts, -1)
    elif "mask" in given:
        (index,), rows, counts = given["indices"], given["values"], given["mask"]
        is_counted = write.reshape(counts, ops.shape(index))
        index = write(aten.where.self, is_counted, index, write.full([], 0, index))
    else:
        return list(given["indices"]), given["values"]
    return [index], write(aten.where.self, counts, rows, write.full([], 0, rows))
