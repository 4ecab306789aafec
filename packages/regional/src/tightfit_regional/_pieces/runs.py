"""Finds the stretches of a graph that can each be handed to a compiler whole.

A run is a stretch of *consecutive* ops with one label. Nothing that computes is ever moved, so
replacing a run by one call can make no cycle and keeps the order that a memory plan chose.
Views, sizes and tuple unpacking compute nothing, so they neither start nor end a run.
"""

import operator
from collections.abc import Callable, Hashable, Iterator

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.node import map_arg

from tightfit_regional import _torch
from tightfit_regional._nodes import SCALARS, is_size, is_view, leaves, subgraphs, traced

RECOMPUTED = "tightfit_recomputed"


def runs(graph: GraphModule, label: Callable[[Node], Hashable | None]) -> Iterator[list[Node]]:
    """Yields the longest runs of `graph`. An op whose label is None belongs to none."""
    numbers = _value_numbers(graph)
    current: Hashable | None = None
    ops: list[Node] = []
    made: set[Node] = set()
    computed: set[int] = set()
    for node in graph.graph.nodes:
        reads_run = any(source in made for source in node.all_input_nodes)
        if node.op == "get_attr" or is_view(node) or (is_size(node) and not reads_run):
            if reads_run:
                made.add(node)
            continue
        wanted = label(node) if node.op == "call_function" else None
        if wanted is not None and not is_compilable(node):
            wanted = None
        # A compiler that saw a value computed twice would keep the first copy for both readers.
        repeats = node.meta.get(RECOMPUTED) and numbers[node] in computed
        if wanted != current or repeats:
            if ops:
                yield ops
            current, ops, made, computed = wanted, [], set(), set()
        if wanted is not None:
            ops.append(node)
            made.add(node)
            computed.add(numbers[node])
    if ops:
        yield ops


def is_compilable(node: Node) -> bool:
    """True if `node` is a pure function from tensors and sizes to tensors of known size.

    Any other op keeps its ATen kernel. A random op then draws eager's numbers and can be replayed,
    and writes, effects and collectives happen once and in order.
    """
    bodies = subgraphs(node)
    if bodies:
        pure = _torch.is_functional_hop(node.target) and all(map(_is_pure, bodies))
    else:
        pure = _torch.is_functional_op(node.target) and not _draws(node)
    if not pure:
        return False
    read = [
        leaf
        for source in node.all_input_nodes
        if source.op != "get_attr"
        for leaf in leaves(traced(source))
    ]
    value = traced(node)
    results = [leaf for leaf in leaves(value) if leaf is not None]
    return (
        bool(results)
        and all(isinstance(leaf, torch.Tensor) for leaf in results)
        and all(isinstance(leaf, (torch.Tensor, *SCALARS)) for leaf in read)
        and not set(free_unbacked_symbols(results)) - set(free_unbacked_symbols(read))
        and (
            isinstance(value, torch.Tensor)
            or all(user.target is operator.getitem for user in node.users)
        )
    )


def _is_pure(body: GraphModule) -> bool:
    calls = (node for node in body.graph.nodes if node.op == "call_function")
    return all(is_view(node) or is_size(node) or is_compilable(node) for node in calls)


def _draws(node: Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    return _torch.arguments(node).get("dropout_p") != 0


def _value_numbers(graph: GraphModule) -> dict[Node, int]:
    """Gives one number to all nodes that apply the same op to the same values."""
    numbers: dict[Node, int] = {}
    known: dict[tuple[object, str], int] = {}
    for node in graph.graph.nodes:
        operands = map_arg((node.args, node.kwargs), lambda source: f"%{numbers[source]}")
        numbers[node] = known.setdefault((node.target, repr(operands)), len(known))
    return numbers
