"""Which inputs and outputs backward may read again.

Between forward and backward the caller may write to any tensor that eager's autograd would not
have saved, and still expects the right gradients. That holds for parameters too: a write through
`.data` leaves no trace, so nothing proves that one has not changed.

The exception is a frozen parameter of which eager saves a changed copy: in another dtype, as under
autocast, or merged with its LoRA factors, as peft does with experts. Keeping those copies would
cost half the model or more, so it is read again, and autograd's version check refuses a change.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch.fx import GraphModule, Node

from tightfit_graph import _torch
from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._fx.kernels import adopt_kernels
from tightfit_graph._fx.programs import program_of
from tightfit_graph._fx.values import Values

_INPUT = "tightfit_rereadable"
_UNSAVED = "tightfit_not_saved_by_eager"
_PARAMETER = "tightfit_parameter"
_OUTPUTS = "tightfit_rereadable_outputs"
_SAVED_AS_WRITTEN = "tightfit_saved_as_written"
_CASTS = (_torch.to_copy, _torch.convert_element_type)


def note_rereadable(
    joint: GraphModule, *, parameters: Collection[int] = (), checkpointed: Collection[int] = ()
) -> None:
    """Records on `joint` what eager would save. `extract` calls this if it has not been called.

    Call it before any pass that removes copies: after `x.clone()` is gone, backward seems to read
    `x`. `parameters` are the positions of the arguments that are parameters. `checkpointed` are the
    positions of the arguments that eager reads again in a checkpoint which the trace has left out.
    """
    adopt_kernels(joint.graph)
    _note(joint, Values(joint.graph), parameters)
    for node in joint.graph.find_nodes(op="placeholder"):
        node.meta[_UNSAVED] = not node.meta[_INPUT]
        node.meta[_INPUT] |= _torch.input_position(node) in checkpointed


def not_saved_by_eager(joint: GraphModule) -> frozenset[int]:
    """Returns the positions of the tensor arguments that eager would not save for backward."""
    inputs = (node for node in joint.graph.find_nodes(op="placeholder") if _nodes.is_tensor(node))
    positions = (_torch.input_position(node) for node in inputs if node.meta[_UNSAVED])
    return frozenset(position for position in positions if position is not None)


@dataclass(frozen=True)
class SavedByEager:
    """The tensors that eager saves, by position among the function's arguments and outputs. One is
    *moved* if the plan reads it in backward for an op that eager runs in forward, or the
    reverse."""

    inputs: tuple[int, ...]
    moved_inputs: frozenset[int]
    moved_outputs: tuple[int, ...]


def saved_by_eager(forward: GraphModule, backward: GraphModule) -> SavedByEager:
    """Returns what eager would save, given the two graphs that `emit` has made."""
    received = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}

    def is_moved(node: Node) -> bool:
        node = _nodes.base_of(node)
        if (twin := received.get(node.name)) is None:
            return True
        return not (_sides_reading(node) <= {"forward"} and _sides_reading(twin) <= {"backward"})

    inputs: dict[int, bool] = {}
    for node in forward.graph.find_nodes(op="placeholder"):
        is_saved = node.meta.get(_INPUT) or node.meta.get(_SAVED_AS_WRITTEN)
        position = _torch.input_position(node)
        if is_saved and position is not None and _nodes.is_tensor(node):
            inputs[position] = inputs.get(position) or is_moved(node)
    saved = forward.graph.output_node().meta[_OUTPUTS]
    outputs = {
        _torch.output_position(forward.graph, i)
        for i, node in enumerate(_nodes.results(forward.graph))
        if i in saved and _nodes.is_tensor(node) and is_moved(node)
    }
    moved = frozenset(position for position in inputs if inputs[position])
    return SavedByEager(tuple(inputs), moved, tuple(i for i in outputs if i is not None))


def pass_on_note(joint: GraphModule, output: Node) -> None:
    """Copies the record of which outputs eager saves to a forward graph's output node."""
    output.meta[_OUTPUTS] = joint.graph.output_node().meta.get(_OUTPUTS, ())


def _sides_reading(node: Node) -> set[str | None]:
    """Returns the sides on which eager reads the node. A tile loop may mix both, and gives None."""
    sides: set[str | None] = set()
    for user in node.users:
        if _nodes.is_view(user) or _nodes.is_getitem(user):
            sides |= _sides_reading(user)
        elif user.op != "output" and not _nodes.is_size_query(user):
            sides.add(None if program_of(user) else _torch.traced_side(user))
    return sides


def is_parameter(placeholder: Node) -> bool:
    """True if `note_rereadable` was told that this input is a parameter."""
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


def _adds_to_first(node: Node) -> bool:
    """True if the op adds a batch of products to a tensor of that shape, as in merging LoRA."""
    is_sum = node.target is torch.ops.aten.baddbmm.default
    return is_sum and _nodes.value(node.all_input_nodes[0]).dim() == _nodes.value(node).dim()


def _note(joint: GraphModule, values: Values, parameters: Collection[int]) -> None:
    saved: set[int] = set()
    casts: defaultdict[int, list[int]] = defaultdict(list)
    sides = _nodes.traced_sides(joint.graph)
    trained = set(_torch.gradient_owners(joint.graph).values())
    results, overwriting = _nodes.results(joint.graph), _torch.overwriting_results(joint.graph)
    for node in values.calls:
        if _nodes.is_size_query(node):
            continue
        # Eager checkpointing saves the inputs of a region.
        if sides[node] == "backward" or _torch.checkpoint_tag(node):
            saved.update(values.reads(node))
        elif node.target in _CASTS or _adds_to_first(node):
            for root in values.held_by(node.args[:1]):
                casts[root] += values.made[node]
    for node in joint.graph.find_nodes(op="placeholder"):
        is_tangent = _nodes.is_tangent(node)
        node.meta[_PARAMETER] = _torch.input_position(node) in parameters
        is_frozen = node.meta[_PARAMETER] and node not in trained
        forms = values.made[node]
        for _ in range(2 * is_frozen):  # A merged copy may be cast in its turn.
            forms = [*forms, *(cast for root in forms for cast in casts[root])]
        node.meta[_INPUT] = is_tangent or not saved.isdisjoint(forms)
        contents = [user.args[1:] for user in node.users if _torch.written(user) == [node]]
        contents += (results[i] for i, target in overwriting.items() if target is node)
        node.meta[_SAVED_AS_WRITTEN] = not saved.isdisjoint(values.held_by(contents))
    kept = (i for i, node in enumerate(results) if saved.issuperset(values.held_by(node)))
    joint.graph.output_node().meta[_OUTPUTS] = set(kept)
