"""Runs, for each set of outputs that reached the loss, a backward that skips the others."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from tightfit import _torch
from tightfit_graph import without_tangents

CompileGraph = Callable[[GraphModule, Sequence[Any]], Any]


def skipping_unused(
    graph: GraphModule, inputs: Sequence[Any], compile_graph: CompileGraph, seldom: range
) -> Any:
    """A boxed backward that accepts None for an incoming gradient.

    That is expected for the forward's outputs at the positions in `seldom`.
    """
    optional = _torch.optional_tangents(graph)
    if not optional:
        return compile_graph(graph, inputs)
    resume = _torch.compile_context()
    compiled_for: dict[tuple[int, ...], Any] = {}

    def variant(missing: tuple[int, ...]) -> Any:
        if missing not in compiled_for:
            present = [value for i, value in enumerate(inputs) if i not in missing]
            with resume():
                compiled_for[missing] = compile_graph(without_tangents(graph, missing), present)
        return compiled_for[missing]

    if _torch.has_symbols(inputs):  # Its guards on the sizes can be installed only now.
        variant(tuple(i for i, output in optional.items() if output in seldom))

    def run(given: list[Any]) -> Any:
        missing = tuple(i for i in optional if given[i] is None)
        for position in reversed(missing):
            del given[position]
        return variant(missing)(given)

    return _torch.as_boxed(run)
