"""The executor: calls a backward's segments in turn, and pauses after each."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch.fx import GraphModule

from tightfit_regional._compiler import Boxed
from tightfit_regional._segments.split import split

Program = Callable[[list[Any]], Iterator[dict[int, Any]]]
"""Empties its list. After each segment it yields the results that are complete, by position."""


def in_segments(
    graph: GraphModule,
    inputs: Sequence[Any],
    compile_graph: Callable[[GraphModule, Sequence[Any]], Boxed],
    wrap: Callable[[Boxed, GraphModule], Boxed] = lambda compiled, _: compiled,
) -> Program:
    """For a backward that `emit` gave cuts. Equal segments are compiled once, and wrapped apart."""
    compiled: dict[str, Boxed] = {}
    steps = []
    for segment in split(graph, inputs):
        call: Boxed = list
        if segment.graph is not None:
            if segment.key not in compiled:
                compiled[segment.key] = compile_graph(segment.graph, segment.inputs)
            call = wrap(compiled[segment.key], segment.graph)
        needed = segment.kept.union(segment.handed.values())
        steps.append((call, segment.reads, segment.makes, needed, segment.handed, segment.kept))

    def run(given: list[Any]) -> Iterator[dict[int, Any]]:
        slots = dict(enumerate(given))
        given.clear()
        return resume(slots)

    def resume(slots: dict[int, Any]) -> Iterator[dict[int, Any]]:
        # No local may name a tensor: it would live on across the yield.
        for call, reads, makes, needed, handed, kept in steps:
            slots.update(zip(makes, call(_taken(slots, reads, needed)), strict=True))
            yield dict(zip(handed, _taken(slots, handed.values(), kept), strict=True))

    return run


def _taken(slots: dict[int, Any], wanted: Iterable[int], kept: frozenset[int]) -> list[Any]:
    taken = [slots[slot] for slot in wanted]
    for slot in slots.keys() - kept:
        del slots[slot]
    return taken
