"""Cuts a backward graph into segments, at the points where its metadata says that it may pause.

A node's metadata holds the number of its segment, unless that is the first. The output's metadata
lists three things for each segment: the positions of the `results` that are handed over after it,
which of those results are then `dropped`, and the `workspace` that their receiver needs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Generic, TypeVar

import torch
from torch.fx import GraphModule, Node

from tightfit_regional import _torch
from tightfit_regional._nodes import attribute, leaves
from tightfit_regional._pieces.outline import extract, fingerprint, layout
from tightfit_regional._pieces.symbols import Symbols

SEGMENT, HANDOVERS = "tightfit_segment", "tightfit_handovers"
_SHAPES_CODE = ("custom", "is_static_input")
"""The keys of node metadata that change the code that a compiler writes."""


T = TypeVar("T")


@dataclass(frozen=True)
class Segment(Generic[T]):
    """One stretch of a backward. Values pass between segments in numbered slots.

    The inputs of the whole graph fill the first slots.
    """

    graph: GraphModule | None
    """None if the segment computes nothing."""
    built: T | None
    """What `build` returned for this graph, or for an earlier one that is equal to it."""
    reads: tuple[int, ...]
    makes: tuple[int, ...]
    handed: dict[int, int]
    """The slots of the results that are handed over after this segment, by position."""
    dropped: tuple[int, ...]
    workspace: int
    kept: frozenset[int] = frozenset()
    """The slots that later segments need."""

    @cached_property
    def needed(self) -> frozenset[int]:
        """The slots that must outlive this segment's call."""
        return self.kept.union(self.handed.values())


def split(
    graph: GraphModule, inputs: Sequence[Any], build: Callable[[GraphModule, Sequence[Any]], T]
) -> list[Segment[T]]:
    """Returns the segments in order. Calls `build` once for each distinct one, with its inputs."""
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
        number = max(number, node.meta.get(SEGMENT, 0))  # Nodes added later have no number.
        members[number][node] = None
    reads = [_sources(nodes, sizes) for nodes in members]
    wanted = {*output.all_input_nodes}.union(*reads)

    segments: list[Segment[T]] = []
    built: dict[str, T] = {}
    for nodes, sources, handover in zip(members, reads, handovers, strict=True):
        made = [node for node in nodes if node in wanted]
        slots |= {node: len(slots) + index for index, node in enumerate(made)}
        examples = [given.get(node, node.meta.get("val")) for node in sources]
        module, key = None, ""
        if nodes:
            module = _torch.module(graph, extract(sources, nodes, made, {}))
            copies = module.graph.find_nodes(op="placeholder")
            for source, placeholder in zip(sources, copies, strict=True):
                placeholder.meta.update(source.meta if source in given else {})
            if (key := _key(module, examples)) not in built:
                built[key] = build(module, examples)
        segments.append(
            Segment(
                module,
                built.get(key),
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
    """Returns the inputs of a segment: its symbolic sizes, then the values read from outside."""
    outer = [s for n in nodes for s in n.all_input_nodes if s not in nodes and s.op != "get_attr"]
    needed = (
        size for node in (*outer, *nodes) for size in sizes.get(node, ()) if size not in nodes
    )
    return list(dict.fromkeys([*needed, *outer]))


def _key(module: GraphModule, examples: list[Any]) -> str:
    """Returns a text that two segments share only if one compiled function serves both."""
    nodes = module.graph.nodes
    marks = [node.meta.get(key) for node in nodes for key in _SHAPES_CODE]
    held = {str(node.target): attribute(node) for node in nodes if node.op == "get_attr"}
    strides = [layout(each) for each in examples if isinstance(each, torch.Tensor)]
    return f"{fingerprint(module.graph, held.__getitem__)} {marks} {strides}"
