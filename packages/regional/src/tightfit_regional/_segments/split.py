"""Takes a backward apart where its metadata says that it may pause.

Each node has the number of its segment, if that is not the first. The output lists, for each
segment, the positions of the `results` that are handed over after it, which of those are then
`dropped`, and the `workspace` that taking them needs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from tightfit_regional import _torch
from tightfit_regional._nodes import attribute, leaves
from tightfit_regional._pieces.outline import fingerprint, layout
from tightfit_regional._pieces.symbols import Symbols

SEGMENT, HANDOVERS = "tightfit_segment", "tightfit_handovers"
_SHAPES_CODE = ("custom", "is_static_input")
"""The metadata that makes a compiler write other code."""


@dataclass(frozen=True)
class Segment:
    """Values lie in numbered slots, of which the whole graph's inputs fill the first."""

    graph: GraphModule | None
    """None if it has nothing to compute."""
    inputs: list[Any]
    key: str
    """Equal for two segments only if one compiled function serves both."""
    reads: tuple[int, ...]
    makes: tuple[int, ...]
    handed: dict[int, int]
    """The slot of each result that is handed over after it, by that result's position."""
    dropped: tuple[int, ...]
    workspace: int
    kept: frozenset[int] = frozenset()
    """The slots that later segments need."""


def split(graph: GraphModule, inputs: Sequence[Any]) -> list[Segment]:
    output = graph.graph.output_node()
    handovers, results = output.meta[HANDOVERS], leaves(output.args[0])
    given = dict(zip(graph.graph.find_nodes(op="placeholder"), inputs, strict=True))
    slots = {node: slot for slot, node in enumerate(given)}
    symbols = Symbols(graph.graph)
    sizes = {
        node: symbols.needed_by(leaves(node.meta.get("val")))
        for node in list(graph.graph.nodes)
        if node.op == "call_function" or node in given
    }
    members: list[dict[Node, None]] = [{} for _ in handovers]
    number = 0
    for node in (node for node in graph.graph.nodes if node.op == "call_function"):
        number = max(number, node.meta.get(SEGMENT, 0))  # A later edit's nodes have no number.
        members[number][node] = None
    reads = [_sources(nodes, sizes) for nodes in members]
    wanted = {*output.all_input_nodes}.union(*reads)

    segments = []
    for nodes, sources, handover in zip(members, reads, handovers, strict=True):
        made = [node for node in nodes if node in wanted]
        slots |= {node: len(slots) + index for index, node in enumerate(made)}
        examples = [given.get(node, node.meta.get("val")) for node in sources]
        module = _module(graph, sources, list(nodes), made) if nodes else None
        segments.append(
            Segment(
                module,
                examples,
                _key(module, examples) if module else "",
                tuple(slots[node] for node in sources),
                tuple(slots[node] for node in made),
                {i: slots[results[i]] for i in handover["results"] if results[i] is not None},
                handover["dropped"],
                handover["workspace"],
            )
        )
    later: frozenset[int] = frozenset()
    for index, segment in reversed(list(enumerate(segments))):
        segments[index] = replace(segment, kept=later)
        later |= {*segment.reads, *segment.handed.values()}
    return segments


def _sources(nodes: dict[Node, None], sizes: dict[Node, list[Node]]) -> list[Node]:
    """What the nodes read from outside, after the sizes of that."""
    outer = [s for n in nodes for s in n.all_input_nodes if s not in nodes and s.op != "get_attr"]
    needed = (
        size for node in (*outer, *nodes) for size in sizes.get(node, ()) if size not in nodes
    )
    return list(dict.fromkeys([*needed, *outer]))


def _module(
    whole: GraphModule, sources: list[Node], nodes: list[Node], made: list[Node]
) -> GraphModule:
    graph = Graph()
    copies: dict[Node, Node] = {}
    for source in sources:
        copies[source] = placeholder = graph.placeholder(source.name)
        kept = source.meta if source.op == "placeholder" else {"val": source.meta.get("val")}
        placeholder.target, placeholder.meta = placeholder.name, dict(kept)

    def copy(node: Node) -> Node:
        if node not in copies:  # Each segment fetches the constants that it reads.
            copies[node] = graph.node_copy(node, copy)
        return copies[node]

    for node in nodes:
        copy(node)
    graph.output(map_arg(tuple(made), copy))
    return _torch.module(whole, graph)


def _key(module: GraphModule, examples: list[Any]) -> str:
    nodes = module.graph.nodes
    marks = [node.meta.get(key) for node in nodes for key in _SHAPES_CODE]
    held = {str(node.target): attribute(node) for node in nodes if node.op == "get_attr"}
    strides = [layout(each) for each in examples if isinstance(each, torch.Tensor)]
    return f"{fingerprint(module.graph, held.__getitem__)} {marks} {strides}"
