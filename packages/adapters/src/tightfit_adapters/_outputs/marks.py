"""Compiles a graph without the fields that were marked as unread. Its caller gets a `Late` each."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import astuple
from typing import Any

from torch.fx import GraphModule

from tightfit_adapters._outputs.kept import CHECKSUM_BYTES
from tightfit_adapters._outputs.late import Late
from tightfit_graph import LateField, leave_out_unread, unread
from tightfit_remat import BudgetError
from tightfit_step import Tracker

_Call = Callable[..., Any]
IS_EXPECTED: ContextVar[Callable[[str], bool]] = ContextVar("expected", default=lambda _: False)
"""Tells whether the script is likely to read a field of this name from the call's result."""


class MarkedError(BudgetError):
    """A graph with marks was refused before any of the call had run. It may fit without them."""


def without_unread(
    graph: GraphModule,
    inputs: Sequence[Any],
    tracker: Tracker,
    compile_graph: Callable[[range, int], _Call],
) -> _Call:
    """Changes the graph, and has it compiled. The result returns as many values as before.

    `compile_graph` is given the positions of the outputs that only late fields need, and the
    bytes of those fields' checksums.
    """
    if not graph.graph.find_nodes(op="call_function", target=unread):
        return compile_graph(range(0), 0)
    layout, kept = leave_out_unread(graph, inputs)
    checksums = CHECKSUM_BYTES * sum(len(x.exposed) for x in layout if isinstance(x, LateField))
    is_first = not tracker.has_calls

    def telling(call: _Call, *args: Any) -> Any:
        try:
            return call(*args)
        except BudgetError as error:
            raise (MarkedError(*astuple(error)) if is_first else error) from None

    expected = [x.tail for x in layout if isinstance(x, LateField) and IS_EXPECTED.get()(x.name)]
    # After a graph break the marks are all that the graph had.
    is_empty = not any(node.op.startswith("call_") for node in graph.graph.nodes)
    with tracker.reserving(sum(tail.made + tail.bytes for tail in expected)):  # With its gradient.
        compiled = graph.forward if is_empty else telling(compile_graph, kept, checksums)

    def run(*inputs: Any) -> list[Any]:
        values = [*telling(compiled, *inputs), *inputs]
        return [values[x] if isinstance(x, int) else Late(x, values, tracker) for x in layout]

    return run
