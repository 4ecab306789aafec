"""Which inputs and outputs backward may read again.

Between forward and backward the caller may write to any tensor that eager's autograd would not
have saved, and still expects the right gradients. That holds for parameters too: a write through
`.data` leaves no trace, so nothing proves that one has not changed.
"""

from collections.abc import Collection

import torch
from torch.fx import GraphModule, Node

from tightfit_graph import _torch
from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._fx.values import Values

_INPUT = "tightfit_rereadable"
_PARAMETER = "tightfit_parameter"
_OUTPUTS = "tightfit_rereadable_outputs"


def note_rereadable(joint: GraphModule, *, parameters: Collection[int] = ()) -> None:
    """Records on `joint` what eager would save. `extract` does this if nobody has.

    Call it before any pass that removes copies: after `x.clone()` is gone, backward seems to read
    `x`. `parameters` are the positions of the traced function's arguments that are parameters.
    """
    _note(joint, Values(joint.graph), parameters)


def is_parameter(placeholder: Node) -> bool:
    """Whether `note_rereadable` was told so."""
    return bool(placeholder.meta.get(_PARAMETER))


def volatile_roots(joint: GraphModule, values: Values, num_fwd_outputs: int) -> set[int]:
    output = joint.graph.output_node()
    if _OUTPUTS not in output.meta:
        _note(joint, values, ())
    written = _torch.inputs_written_after_forward(joint.graph)
    inputs = joint.graph.find_nodes(op="placeholder")
    exposed = [node for node in inputs if node in written or not node.meta.get(_INPUT)]
    results = _nodes.results(joint.graph)[:num_fwd_outputs]
    returned = values.held_by([r for i, r in enumerate(results) if i not in output.meta[_OUTPUTS]])
    returned = [root for root in returned if values.roots[root].node.op != "placeholder"]
    found = {*values.held_by(exposed), *returned}
    return {root for root in found if isinstance(values.roots[root].value, torch.Tensor)}


def _note(joint: GraphModule, values: Values, parameters: Collection[int]) -> None:
    saved: set[int] = set()
    sides = _nodes.traced_sides(joint.graph)
    for node in values.calls:
        if _nodes.is_size_query(node):
            continue
        # Eager checkpointing saves the inputs of a region.
        if sides[node] == "backward" or _torch.checkpoint_tag(node):
            saved.update(values.reads(node))
    for node in joint.graph.find_nodes(op="placeholder"):
        is_tangent = _nodes.is_tangent(node)
        node.meta[_PARAMETER] = _torch.input_position(node) in parameters
        is_saved = not saved.isdisjoint(values.made[node])
        node.meta[_INPUT] = is_tangent or is_saved
    output = joint.graph.output_node()
    results = enumerate(_nodes.results(joint.graph))
    output.meta[_OUTPUTS] = {i for i, node in results if saved.issuperset(values.held_by(node))}
