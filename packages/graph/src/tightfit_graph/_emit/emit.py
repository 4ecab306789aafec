"""Schedule -> the forward and backward graphs of AOTAutograd's partition contract."""

from collections import Counter
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import GraphModule, Node

from tightfit_graph import _torch
from tightfit_graph._emit.builder import Builder
from tightfit_graph._emit.random_replay import RandomReplay
from tightfit_graph._fx import gathers as _gathers
from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._fx.values import Values
from tightfit_graph._problem import Problem, Schedule


def emit(
    joint: GraphModule,
    problem: Problem,
    schedule: Schedule,
    *,
    num_fwd_outputs: int,
    static_inputs: Collection[int] = (),
    graph_safe_rng: bool = False,
) -> tuple[GraphModule, GraphModule]:
    """Builds the two graphs. `problem` must come from what `extract` made of this `joint`.

    With `graph_safe_rng`, a replayed CUDA random op draws from generators that are graph inputs,
    which CUDA graphs can capture, and not from a saved state tensor, which they cannot.
    """
    values = Values(joint.graph)
    inputs = joint.graph.find_nodes(op="placeholder")
    results = _nodes.results(joint.graph)
    descriptions = _torch.tree_leaves(joint.graph.output_node().meta.get("desc", []))
    descriptions = descriptions or [None] * len(results)
    calls = {node.name: node for node in values.calls}
    order = [calls[problem.ops[index].name] for index in schedule.ops]
    runs = Counter(node.name for node in order)
    repeats = {calls[op.name]: runs[op.name] for op in problem.ops if op.random}
    replay = RandomReplay({node: n for node, n in repeats.items() if n > 1}, graph_safe_rng)

    forward = Builder(values, problem, replay)
    for position, node in enumerate(n for n in inputs if not _nodes.is_backward_input(n)):
        forward.take(node).meta["is_static_input"] = position in static_inputs
    for index, node in zip(schedule.ops[: schedule.boundary], order, strict=False):
        forward.run(problem.ops[index], node)
    returned = forward.results(results[:num_fwd_outputs], problem.outputs)

    backward = Builder(values, problem, replay, forward)
    given = [backward.take(node) for node in inputs if _reaches_backward_directly(node)]
    for index, node in list(zip(schedule.ops, order, strict=True))[schedule.boundary :]:
        backward.run(problem.ops[index], node)
    gradients = backward.results(results[num_fwd_outputs:], problem.gradients)

    shards = {shard.name for steps in _gathers.noted(joint.graph) for shard in steps}
    for node in forward.inputs:  # Another rank's backward may gather any of them again.
        if node.name in shards:
            backward.receive(node)

    tensors, objects, scalars = _saved(forward, backward, given)
    saved = [*tensors, *objects, *scalars]
    _torch.describe_outputs(
        forward.graph.output((*returned, *saved)), descriptions[:num_fwd_outputs], saved
    )
    _torch.describe_outputs(backward.graph.output(tuple(gradients)), descriptions[num_fwd_outputs:])
    given.sort(key=lambda node: (not _nodes.is_tangent(node), "bwd_" not in node.name))
    received = [backward.receive(node) for node in (*scalars, *tensors, *objects)]
    forward.order_inputs([*forward.inputs, *replay.generators["fwd"]])
    backward.order_inputs([*received, *given, *replay.generators["bwd"]])
    return _torch.module(joint, forward.graph), _torch.module(joint, backward.graph)


def _reaches_backward_directly(node: Node) -> bool:
    return _nodes.is_backward_input(node) or isinstance(_nodes.value(node), _torch.BackwardState)


def _saved(
    forward: Builder, backward: Builder, given: list[Node]
) -> tuple[list[Node], list[Node], list[Node]]:
    """The forward's nodes that backward receives: tensors, opaque objects and symbolic scalars."""
    crossing = [node for node in forward.graph.nodes if node in backward.received]
    used = _torch.symbols_in(_nodes.value(node) for node in (*crossing, *given))
    bindings: dict[Any, Node] = {}
    for node in forward.graph.nodes:
        if isinstance(scalar := _nodes.value(node), _nodes.SCALARS):
            for symbol in _torch.symbols_bound_by(scalar) & used:
                bindings.setdefault(symbol, node)
    scalars = [node for node in crossing if isinstance(_nodes.value(node), _nodes.SCALARS)]
    tensors = [node for node in crossing if isinstance(_nodes.value(node), torch.Tensor)]
    kinds = (torch.Tensor, *_nodes.SCALARS)
    objects = [node for node in crossing if not isinstance(_nodes.value(node), kinds)]
    tensors.sort(key=lambda node: bool(node.meta.get(_torch.UNCHECKED)))
    return tensors, objects, list(dict.fromkeys([*bindings.values(), *scalars]))
