"""Takes the outputs that were marked as unread out of Dynamo's graph.

The graph then returns the few values that such an output is made from.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule

from tightfit_graph import _torch
from tightfit_graph._dynamo.feeding import feeding
from tightfit_graph._dynamo.tails import Tail, Tails
from tightfit_graph._dynamo.writes import storages_of, storages_of_all
from tightfit_graph._fx import nodes as _nodes


@dataclass(frozen=True)
class LateField:
    """An output that was left out. Positions are in the new outputs followed by the inputs."""

    name: str
    tail: Tail
    sources: list[int]
    exposed: set[int]
    """The sources that the script can change."""
    dependents: list[int]
    """What the graph computes from the field, such as the loss."""


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def unread(field: torch.Tensor, name: str) -> Any:
    """Returns the field. In traced code it marks an output that the script may never read."""
    if torch.overrides.has_torch_function_unary(field):  # A chain records the mark for later.
        return torch.overrides.handle_torch_function(unread, (field,), field, name)
    return field.view_as(field) if torch.compiler.is_compiling() else field


def leave_out_unread(
    graph: GraphModule, inputs: Sequence[Any]
) -> tuple[list[int | LateField], range]:
    """Changes the graph. Returns what became of each output, and which outputs are new.

    An output that stays is given by its new position, as in a `LateField`.
    """
    output, given = graph.graph.output_node(), graph.graph.find_nodes(op="placeholder")
    marked = enumerate(_nodes.results(graph.graph))
    names = {i: str(x.args[1]) for i, x in marked if x.target is unread}
    for mark in graph.graph.find_nodes(op="call_function", target=unread):
        mark.replace_all_uses_with(mark.args[0])
        graph.graph.erase_node(mark)
    results, pairs = _nodes.results(graph.graph), feeding(graph)
    weights = {node for node, each in zip(given, inputs, strict=False) if _torch.is_static(each)}
    finder, others = Tails(graph, weights), [x for i, x in enumerate(results) if i not in names]
    tails = {i: tail for i in names if (tail := finder.of(results[i], others))}
    returned = dict.fromkeys(x for i, x in enumerate(results) if not (i in tails or x in given))
    sources = dict.fromkeys(x for tail in tails.values() for x in tail.sources if x not in given)
    output.args = (outputs := tuple(returned | sources),)
    graph.recompile()

    places = {node: i for i, node in enumerate([*outputs, *given])}
    visible = storages_of_all([*returned, *given])

    def field(i: int) -> LateField:
        fed = ([*results, *given][j] for feature, j in pairs if feature == i and j not in tails)
        return LateField(
            names[i],
            tails[i],
            sources=[places[node] for node in tails[i].sources],
            exposed={places[node] for node in tails[i].sources if storages_of(node) & visible},
            dependents=[places[node] for node in fed],
        )

    layout = [field(i) if i in tails else places[node] for i, node in enumerate(results)]
    return layout, range(len(returned), len(outputs))
