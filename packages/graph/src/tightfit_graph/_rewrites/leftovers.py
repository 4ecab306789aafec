"""Names the large values of a tiled graph that no finder of tile regions has recognized."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence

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
    traced_graph: Graph, tiled: Graph, outputs: int, fused: Mapping[str, str], notes: Sequence[str]
) -> Iterator[str]:
    """Yields a note for the first of each connected set of large forward values that are whole.

    A set needs none if one of the earlier `notes` names an op that makes or reads a value of it.
    """
    layers = [x for x in wide.needed_by_forward(traced_graph, outputs) if kind_of(x) == "product"]
    inputs = [_elements(x.all_input_nodes[-2]) for x in layers if _is_layer(x)]
    if not inputs:
        return
    given = tiled.find_nodes(op="placeholder")
    weights = max(map(_elements, filter(is_parameter, given)), default=0)
    least = max(_LARGE * statistics.median_low(inputs), weights + 1, sizing.LEAST_BYTES)
    heads = filter(wide.is_head, wide.widening(tiled, outputs))
    covered = set().union(*map(wide.before_products, heads))
    forward = wide.needed_by_forward(tiled, outputs)
    large = {x for x in forward if x.op == "call_function" and _elements(x) >= least}
    for node in sorted(large):
        if node in covered or _nodes.is_view(node) or fused.get(node.name) == "inline":
            continue
        values = _nodes.reachable(
            [node], lambda x: large.intersection([*x.users, *x.all_input_nodes])
        )
        places = {place_of(x) for value in values for x in (value, *value.users) if x in forward}
        if covered.isdisjoint(values) and not any(x in note for x in places for note in notes):
            yield (
                f"The result of {place_of(node)}, of shape {tuple(map(traced, shape(node)))}, "
                "stays whole: it is not part of a loss head, an MLP, attention with a softmax, or "
                "experts that use grouped matmuls."
            )
        covered |= values


def _is_layer(product: Node) -> bool:
    """True for a plain matmul that is not the second half of a low-rank adapter."""
    is_plain = len(shape(product)) == 2 and len(product.all_input_nodes) > 1
    return is_plain and not sizing.is_adapter(product)


def _elements(node: Node) -> int:
    is_sized = _nodes.is_tensor(node) and not _torch.binds_symbols(node)
    return math.prod(map(traced, shape(node))) if is_sized else 0
