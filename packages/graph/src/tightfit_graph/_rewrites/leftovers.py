"""Names the large values of a tiled graph that no finder of tile regions has recognized."""

import math
import statistics
from collections.abc import Iterator, Mapping

from torch.fx import Graph, Node

from tightfit_graph import _torch
from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._fx.rereading import is_parameter
from tightfit_graph._rewrites.regions import sizing, wide
from tightfit_graph._rewrites.regions.row_ops import kind_of, shape, traced
from tightfit_graph._rewrites.writer import place_of

_LARGE = 8
"""A value is large if it has this many times the elements of a typical layer's input."""


def unrecognized(
    traced_graph: Graph, tiled: Graph, outputs: int, fused: Mapping[str, str]
) -> Iterator[str]:
    """Yields a note for the first of each run of large forward values that are still whole."""
    layers = [x for x in wide.needed_by_forward(traced_graph, outputs) if kind_of(x) == "product"]
    inputs = [_elements(x.all_input_nodes[-2]) for x in layers if _is_layer(x)]
    if not inputs:
        return
    given = tiled.find_nodes(op="placeholder")
    weights = max(map(_elements, filter(is_parameter, given)), default=0)
    least = max(_LARGE * statistics.median_low(inputs), weights + 1, sizing.LEAST_BYTES)
    heads = filter(wide.is_head, wide.widening(tiled, outputs))
    covered = set().union(*map(wide.before_products, heads))
    for node in sorted(wide.needed_by_forward(tiled, outputs) - covered):
        if node.op != "call_function" or _elements(node) < least:
            continue
        if not covered.isdisjoint(node.all_input_nodes):
            covered.add(node)
        elif not _nodes.is_view(node) and fused.get(node.name) != "inline":
            covered.add(node)
            yield (
                f"The result of {place_of(node)}, of shape {tuple(map(traced, shape(node)))}, "
                "stays whole: it is not part of a loss head, an MLP, attention with a softmax, or "
                "experts that use grouped matmuls."
            )


def _is_layer(product: Node) -> bool:
    """True for a plain matmul that is not the second half of a low-rank adapter."""
    is_plain = len(shape(product)) == 2 and len(product.all_input_nodes) > 1
    return is_plain and not sizing.is_adapter(product)


def _elements(node: Node) -> int:
    is_sized = _nodes.is_tensor(node) and not _torch.binds_symbols(node)
    return math.prod(map(traced, shape(node))) if is_sized else 0
