"""Takes the fields that were marked as unread out of Dynamo's graph.

The graph returns the few values that such a field is made from, and its caller gets a `Late` in
the field's place.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch.fx import GraphModule, Node

from tightfit import _torch
from tightfit._backend.features import feeding
from tightfit._backend.outputs.kept import CHECKSUM_BYTES
from tightfit._backend.outputs.late import Field, Late
from tightfit._backend.outputs.tail import Tails
from tightfit._backend.writes import storages_of
from tightfit_remat import BudgetError
from tightfit_step import Ledger

_Call = Callable[..., Any]
IS_EXPECTED: ContextVar[Callable[[str], bool]] = ContextVar("expected", default=lambda _: False)
"""Whether the script is likely to read a field of this name from the running call's result."""


class MarkedError(BudgetError):
    """A graph with marks was refused before any of the call had run. It may fit without them."""


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def unread(field: torch.Tensor, name: str) -> Any:
    """The field. In a graph it is a mark, and the graph may return a `Late` instead."""
    return field.view_as(field) if torch.compiler.is_compiling() else field


def without_unread(
    graph: GraphModule,
    inputs: Sequence[Any],
    ledger: Ledger,
    compile_graph: Callable[[range, int], _Call],
) -> _Call:
    """Changes the graph, and has it compiled. The result returns as many values as before.

    `compile_graph` is given the positions of the outputs that only late fields need, and the
    bytes of those fields' checksums.
    """
    if not graph.graph.find_nodes(op="call_function", target=unread):
        return compile_graph(range(0), 0)
    layout, kept = _leave_out(graph, inputs)
    checksums = CHECKSUM_BYTES * sum(len(x.exposed) for x in layout if isinstance(x, Field))
    is_first = not ledger.has_calls

    def telling(call: _Call, *args: Any) -> Any:
        try:
            return call(*args)
        except BudgetError as error:
            raise (MarkedError(str(error), error.floor) if is_first else error) from None

    expected = [x.tail for x in layout if isinstance(x, Field) and IS_EXPECTED.get()(x.name)]
    ledger.job.kept_back = sum(tail.made + tail.bytes for tail in expected)  # With its gradient.
    try:  # After a graph break the marks are all that the graph had.
        is_empty = not any(node.op.startswith("call_") for node in graph.graph.nodes)
        compiled = graph.forward if is_empty else telling(compile_graph, kept, checksums)
    finally:
        ledger.job.kept_back = 0

    def run(*inputs: Any) -> list[Any]:
        values = [*telling(compiled, *inputs), *inputs]
        return [values[x] if isinstance(x, int) else Late(x, values, ledger) for x in layout]

    return run


def _leave_out(graph: GraphModule, inputs: Sequence[Any]) -> tuple[list[int | Field], range]:
    """What became of each output, and which outputs are new. A position is as in a `Field`."""
    output, given = graph.graph.output_node(), graph.graph.find_nodes(op="placeholder")
    names = {i: str(x.args[1]) for i, x in enumerate(_results(graph)) if x.target is unread}
    for mark in graph.graph.find_nodes(op="call_function", target=unread):
        mark.replace_all_uses_with(mark.args[0])
        graph.graph.erase_node(mark)
    results, pairs = _results(graph), feeding(graph)
    weights = {node for node, each in zip(given, inputs, strict=False) if _torch.is_static(each)}
    finder, others = Tails(graph, weights), [x for i, x in enumerate(results) if i not in names]
    tails = {i: tail for i in names if (tail := finder.of(results[i], others))}
    returned = dict.fromkeys(x for i, x in enumerate(results) if not (i in tails or x in given))
    sources = dict.fromkeys(x for tail in tails.values() for x in tail.sources if x not in given)
    output.args = (outputs := tuple(returned | sources),)
    graph.recompile()

    places = {node: i for i, node in enumerate([*outputs, *given])}
    visible = {storage for node in [*returned, *given] for storage in storages_of(node)}

    def field(i: int) -> Field:
        fed = ([*results, *given][j] for feature, j in pairs if feature == i and j not in tails)
        return Field(
            names[i],
            tails[i],
            sources=[places[node] for node in tails[i].sources],
            exposed={places[node] for node in tails[i].sources if storages_of(node) & visible},
            dependents=[places[node] for node in fed],
        )

    layout = [field(i) if i in tails else places[node] for i, node in enumerate(results)]
    return layout, range(len(returned), len(outputs))


def _results(graph: GraphModule) -> list[Node]:
    results: Any = graph.graph.output_node().args[0]
    return list(results)
