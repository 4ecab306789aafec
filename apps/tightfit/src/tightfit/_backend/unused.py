"""Runs, for each set of outputs that reached the loss, a backward that skips the others."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from tightfit import _torch
from tightfit_graph import without_tangents

CompileGraph = Callable[[GraphModule, Sequence[Any]], Any]

_STAND_INS = "tightfit_stand_ins"
"""Where `without_tangents` lists its zeros, in the metadata of its output."""


def skipping_unused(
    graph: GraphModule, inputs: Sequence[Any], compile_graph: CompileGraph, seldom: range
) -> Any:
    """Returns a boxed backward that accepts None for an incoming gradient.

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
                pruned = without_tangents(graph, missing)
                stand_ins = pruned.graph.output_node().meta[_STAND_INS]
                compiled_for[missing] = compile_graph(pruned, present), stand_ins
        return compiled_for[missing]

    if _torch.has_symbols(inputs):  # Its guards on the sizes can be installed only now.
        variant(tuple(i for parts, output in optional if output in seldom for i in parts))

    def run(given: list[Any]) -> Any:
        missing: list[int] = []
        for parts, _ in optional:  # One None stands for all the parts of a subclass.
            if given[position := parts[0] - len(missing)] is None:
                del given[position]
                missing += parts
        compiled, stand_ins = variant(tuple(missing))
        results = compiled(given)
        if stand_ins:
            _torch.without_gradients_of([results[position] for position in stand_ins])
        return results

    return _torch.as_boxed(run)
