"""Runs a backward's segments in turn, and pauses after each."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch.fx import GraphModule

from tightfit_regional._compiler import Boxed
from tightfit_regional._segments.split import split

Program = Callable[[list[Any]], Iterator[dict[int, Any]]]
"""Empties its list of inputs, and after each segment yields the finished results by position."""


def in_segments(
    graph: GraphModule,
    inputs: Sequence[Any],
    compile_graph: Callable[[GraphModule, Sequence[Any]], Boxed],
    wrap: Callable[[Boxed, GraphModule], Boxed] = lambda compiled, _: compiled,
) -> Program:
    """Compiles a backward graph that `tightfit_graph.emit` has marked with segments.

    Equal segments are compiled once. `wrap` is called for every segment that computes something.
    """
    segments = split(graph, inputs, compile_graph)
    calls: list[Boxed] = [wrap(s.built, s.graph) if s.built and s.graph else list for s in segments]

    def run(given: list[Any]) -> Iterator[dict[int, Any]]:
        slots = dict(enumerate(given))
        given.clear()
        return resume(slots)

    def resume(slots: dict[int, Any]) -> Iterator[dict[int, Any]]:
        # No local may name a tensor: it would live on across the yield.
        for call, s in zip(calls, segments, strict=True):
            slots.update(zip(s.makes, call(_taken(slots, s.reads, s.needed)), strict=True))
            yield dict(zip(s.handed, _taken(slots, s.handed.values(), s.kept), strict=True))

    return run


def _taken(slots: dict[int, Any], wanted: Iterable[int], kept: frozenset[int]) -> list[Any]:
    taken = [slots[slot] for slot in wanted]
    for slot in slots.keys() - kept:
        del slots[slot]
    return taken
