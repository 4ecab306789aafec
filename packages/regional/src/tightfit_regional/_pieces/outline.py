"""Turns a run of ops into a graph of its own, and puts a call in its place.

Only tensors that own their memory leave a piece. Views of them are taken afterwards and views
of its inputs beforehand, so a compiler can neither copy a view nor lose an alias, and two layers
give the same piece wherever a partitioner happened to put their views.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from tightfit_regional import _torch
from tightfit_regional._compiler import Boxed
from tightfit_regional._nodes import SCALARS, attribute, is_view, leaves, values_in
from tightfit_regional._pieces.symbols import Symbols


@dataclass(frozen=True)
class Piece:
    """A graph, `body`, that computes `outputs` from `inputs`. Those are the outer graph's nodes."""

    body: Graph
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    covered: tuple[Node, ...]
    views_after: tuple[Node, ...]
    last: Node
    attributes: dict[str, GraphModule]

    def module(self) -> GraphModule:
        return GraphModule(self.attributes, self.body)

    @functools.cached_property
    def key(self) -> str:
        """Equal for two pieces only if one compiled function serves both."""
        text = fingerprint(self.body, self.attributes.__getitem__)
        return f"{_torch.trace_of(values_in(self.body))} {text}"


def outline(ops: Sequence[Node], symbols: Symbols) -> Piece:
    """Returns the piece that computes `ops`, which must be consecutive."""
    owners = set(ops)
    covered: dict[Node, None] = {}
    for node in _between(ops[0], ops[-1]):
        if node in owners or (is_view(node) and node.all_input_nodes[0] in covered):
            covered[node] = None
        if node in owners and not isinstance(node.meta["val"], torch.Tensor):
            owners.update(node.users)
            covered.update(dict.fromkeys(node.users))

    read_later: set[Node] = set()
    read_inside = set(ops)
    for node in reversed(covered):
        for user in node.users:
            if user not in covered or (user in read_later and user not in owners):
                read_later.add(node)
            if user in read_inside:
                read_inside.add(node)
        if node in owners:
            read_inside.add(node)

    inside = [node for node in covered if node in read_inside]
    outputs = [node for node in inside if node in owners and node in read_later]
    sources = dict.fromkeys(s for node in inside for s in node.all_input_nodes if s not in covered)
    bodies = [s for s in sources if s.op == "get_attr" and isinstance(attribute(s), GraphModule)]
    values = [s for s in sources if s not in bodies]
    sizes = symbols.needed_by([leaf for s in values for leaf in leaves(s.meta.get("val"))])
    inputs = list(dict.fromkeys([*sizes, *values]))

    # Numbered names make equal pieces give equal code, which Inductor's caches can then share.
    attributes = {source: f"body_{index}" for index, source in enumerate(bodies)}
    names = {source: f"input_{index}" for index, source in enumerate(inputs)}
    names |= attributes | {node: f"v{index}" for index, node in enumerate(inside)}
    return Piece(
        body=extract(inputs, inside, outputs, names),
        inputs=tuple(inputs),
        outputs=tuple(outputs),
        covered=tuple(covered),
        views_after=tuple(node for node in covered if node in read_later and node not in owners),
        last=ops[-1],
        attributes={name: attribute(source) for source, name in attributes.items()},
    )


def extract(
    inputs: Sequence[Node],
    nodes: Iterable[Node],
    outputs: Sequence[Node],
    names: Mapping[Node, str],
) -> Graph:
    """Returns a graph that computes `outputs` from `inputs` with copies of `nodes`.

    An attribute that is not among the inputs is fetched where it is first read. A node keeps its
    name, and an attribute its target, unless `names` has another.
    """
    graph = Graph()
    copies: dict[Node, Node] = {}
    for source in inputs:
        copies[source] = placeholder = graph.placeholder(names.get(source, source.name))
        placeholder.target = placeholder.name
        is_constant = source.op == "get_attr" and "val" not in source.meta
        placeholder.meta["val"] = attribute(source) if is_constant else source.meta.get("val")

    def copy(node: Node) -> Node:
        if node not in copies:
            args, kwargs = map_arg((node.args, node.kwargs), copy)
            target = names.get(node, node.target) if node.op == "get_attr" else node.target
            name = names.get(node, node.name)
            copies[node] = graph.create_node(node.op, target, args, kwargs, name)
            copies[node].meta = dict(node.meta)
        return copies[node]

    for node in nodes:
        copy(node)
    graph.output(tuple(map(copy, outputs)))
    return graph


def replace(piece: Piece, compiled: Boxed) -> Node:
    """Makes the outer graph call `compiled` in place of the piece's ops. Returns that call."""

    def region(inputs: list[Any]) -> Sequence[Any]:
        return compiled(inputs)

    graph = piece.last.graph
    with graph.inserting_before(piece.last):
        # The outer graph drops its names once the list is made, so the callee can free each input.
        call = graph.call_function(region, (graph.call_function(hand_over, piece.inputs),))
        for index, node in enumerate(piece.outputs):
            result = graph.call_function(operator.getitem, (call, index))
            result.meta = node.meta
            node.replace_all_uses_with(result)
    for view in piece.views_after:
        piece.last.prepend(view)
    kept = set(piece.views_after)
    for node in reversed(piece.covered):
        if node not in kept:
            graph.erase_node(node)
    return call


def hand_over(*inputs: Any) -> list[Any]:
    return list(inputs)


def _between(first: Node, last: Node) -> Iterator[Node]:
    while first is not last:
        yield first
        first = first.next
    yield last


def fingerprint(graph: Graph, held: Callable[[str], Any]) -> str:
    numbers = {node: f"%{index}" for index, node in enumerate(graph.nodes)}
    lines = []
    for node in graph.nodes:
        if node.op == "placeholder":
            lines.append(layout(node.meta.get("val")))
        elif node.op == "get_attr":
            value = held(node.target)
            if isinstance(value, GraphModule):
                lines.append(fingerprint(value.graph, value.__getattr__))
            else:
                lines.append(f"constant {id(value)}")
        else:
            args, kwargs = map_arg((node.args, node.kwargs), numbers.__getitem__)
            lines.append(f"{node.target} {args} {kwargs} {layout(node.meta.get('val'))}")
    return "{" + "\n".join(lines) + "}"


_spelled = functools.lru_cache(maxsize=1024)(str)
"""`str` with a cache, because SymPy prints slowly."""


def layout(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        strided = value.layout == torch.strided
        place = (*value.stride(), value.storage_offset()) if strided else ()
        sizes = (
            _spelled(getattr(getattr(n, "node", n), "expr", n)) for n in (*value.shape, *place)
        )
        return f"{value.dtype} {value.device} {value.layout} {' '.join(sizes)}"
    return repr(value) if isinstance(value, SCALARS) else ""
