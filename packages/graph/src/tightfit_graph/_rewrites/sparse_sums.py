"""Adds an embedding's gradient straight into another gradient of the same table.

Left alone, a tied table's gradient takes three times its size: the two terms and their sum.
"""

from typing import Any

import torch
from torch.fx import Graph, Node

from tightfit_graph import _torch
from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._rewrites import row_ops as ops
from tightfit_graph._rewrites.writer import Writer, aten, same_shape


def sum_in_place(graph: Graph) -> None:
    write = Writer(graph)
    late = _nodes.reachable(filter(_nodes.is_backward_input, graph.nodes), downstream=True)
    for node in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        terms: Any = node.args
        if node.kwargs or not all(
            isinstance(term, Node) and _is_alike(term, node) for term in terms
        ):
            continue
        for dense, sparse in (terms, terms[::-1]):
            if dense in late and _is_spare(dense) and _is_lookup_gradient(sparse):
                write.like(node, before=node)
                total = write(aten.index_put_.default, dense, *_rows(write, sparse), True)
                node.replace_all_uses_with(total)
                graph.erase_node(node)
                late.add(total)
                break


def _is_alike(term: Node, total: Node) -> bool:
    one, other = _nodes.value(term), _nodes.value(total)
    if not isinstance(one, torch.Tensor) or len(term.users) > 1 or one.dim() != 2:
        return False
    is_laid_alike = same_shape([*one.shape, *one.stride()], [*other.shape, *other.stride()])
    return is_laid_alike and (one.dtype, one.device) == (other.dtype, other.device)


def _is_spare(node: Node) -> bool:
    """Whether the backward makes it, and nothing else looks at its memory."""
    if len(node.users) > 1 or not ops.short_name(node):
        return False
    is_alias = _nodes.is_view(node) or bool(_torch.written(node))
    return not is_alias or _is_spare(node.all_input_nodes[0])


def _is_lookup_gradient(node: Node) -> bool:
    # Each 16-bit addition would round the whole sum.
    if not ops.short_name(node) or _nodes.value(node).element_size() < 4:
        return False
    name, given = ops.short_name(node), _torch.arguments(node)
    if name == "embedding_dense_backward":
        return not given["scale_grad_by_freq"]
    if name == "_unsafe_masked_index_put_accumulate" or (
        name in ("index_put", "_unsafe_index_put") and given["accumulate"]
    ):
        indices = given["indices"]
        is_lookup = len(indices) == 1 and _nodes.value(indices[0]).dtype != torch.bool
        return is_lookup and ops.is_zeros(given["self"])
    return False


def _rows(write: Writer, sparse: Node) -> tuple[list[Node], Node]:
    """The indices and the rows that it adds up."""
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
