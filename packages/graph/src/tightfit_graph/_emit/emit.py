"""Turns a schedule into the forward and backward graphs that AOTAutograd expects."""

from collections import Counter
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import GraphModule, Node

from tightfit_graph import _torch
from tightfit_graph._emit.builder import Builder
from tightfit_graph._emit.random_replay import RandomReplay
from tightfit_graph._emit.transfers import Transfers
from tightfit_graph._fx import gathers as _gathers
from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._fx.repeating import is_replayable, is_seeding, may_draw
from tightfit_graph._fx.rereading import pass_on_note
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
    repeatable: bool = False,
) -> tuple[GraphModule, GraphModule]:
    """Returns the forward and backward graphs. `problem` must be extracted from this `joint`.

    A backward with cuts is still one graph, and can run whole. Its metadata says where it may be
    split into segments.

    With `graph_safe_rng`, a replayed CUDA random op draws from generators that are graph inputs,
    which CUDA graphs can capture, and not from a saved state tensor, which they cannot. With
    `repeatable`, every random op of the forward is a `draw`, so that a `Tape` can repeat them all.
    """
    values = Values(joint.graph)
    inputs = joint.graph.find_nodes(op="placeholder")
    results = _nodes.results(joint.graph)
    descriptions = _torch.descriptions(joint.graph) or [None] * len(results)
    calls = {node.name: node for node in values.calls}
    order = [calls[problem.ops[index].name] for index in schedule.ops]
    runs = Counter(node.name for node in order)
    repeats = {calls[op.name]: runs[op.name] for op in problem.ops if op.random}
    repeats = {node: count for node, count in repeats.items() if count > 1}
    for node in order[: schedule.boundary] if repeatable else ():
        if is_seeding(node) or (may_draw(node) and is_replayable(node)):
            repeats.setdefault(node, 1)
    replay = RandomReplay(repeats, graph_safe_rng)

    forward, transfers = Builder(values, problem, replay.call), Transfers(problem, schedule)
    for position, node in enumerate(n for n in inputs if not _nodes.is_backward_input(n)):
        forward.take(node).meta["is_static_input"] = position in static_inputs
    for position in range(schedule.boundary):
        transfers.fetch(forward, position)
        forward.run(problem.ops[schedule.ops[position]], order[position])
        transfers.send(forward, position + 1)
    returned = forward.results(results[:num_fwd_outputs], problem.outputs)

    backward = Builder(values, problem, replay.call, forward)
    given = [backward.take(node) for node in inputs if _reaches_backward_directly(node)]
    wanted, cuts, handed = results[num_fwd_outputs:], dict(schedule.cuts), list[dict[int, Node]]()
    for position in range(schedule.boundary, len(order)):
        transfers.fetch(backward, position)
        backward.run(problem.ops[schedule.ops[position]], order[position])
        if position + 1 in cuts:
            handed.append(backward.hand_over(wanted, cuts[position + 1]))
        transfers.send(backward, position + 1)
    early = {position: node for each in handed for position, node in each.items()}
    rest = [None if position in early else node for position, node in enumerate(wanted)]
    last = backward.results(rest, problem.gradients)
    gradients = [early.get(position, node) for position, node in enumerate(last)]

    shards = {shard.name for steps in _gathers.noted(joint.graph) for shard in steps}
    for node in forward.inputs:  # Another rank's backward may gather any of them again.
        if node.name in shards:
            backward.receive(node)

    tensors, objects, scalars = _saved(forward, backward, given)
    saved = [*tensors, *objects, *scalars]
    _torch.describe_outputs(
        forward.graph.output((*returned, *saved)), descriptions[:num_fwd_outputs], saved
    )
    pass_on_note(joint, forward.graph.output_node())
    _torch.describe_outputs(backward.graph.output(tuple(gradients)), descriptions[num_fwd_outputs:])
    if handed:
        handed.append({i: node for i, node in enumerate(last) if isinstance(node, Node)})
        described = _handovers(joint, problem, handed, num_fwd_outputs)
        backward.graph.output_node().meta[_nodes.HANDOVERS] = described
    given.sort(key=lambda node: (not _nodes.is_tangent(node), "bwd_" not in node.name))
    received = [backward.receive(node) for node in (*scalars, *tensors, *objects)]
    _nodes.move_to_front(forward.graph, [*forward.inputs, *replay.generators["fwd"]])
    _nodes.move_to_front(backward.graph, [*received, *given, *replay.generators["bwd"]])
    return _torch.module(joint, forward.graph), _torch.module(joint, backward.graph)


def _handovers(
    joint: GraphModule,
    problem: Problem,
    handed: list[dict[int, Node]],
    num_fwd_outputs: int,
) -> list[dict[str, Any]]:
    """Describes each segment as plain data: the positions of its `results`, the `arguments` that
    they are gradients of, which results are `dropped`, and the `workspace` for hooks."""
    owners = {i - num_fwd_outputs: n for i, n in _torch.gradient_owners(joint.graph).items()}
    by_weight = {problem.storages[each.weight].name: each for each in problem.handovers}
    described = []
    for results in handed:
        taken = {i: by_weight[owners[i].name] for i in results if owners[i].name in by_weight}
        described.append(
            {
                "results": tuple(results),
                "arguments": tuple(_torch.input_position(owners[i]) for i in results),
                "dropped": tuple(i for i, each in taken.items() if not each.stays),
                "workspace": max((each.workspace for each in taken.values()), default=0),
            }
        )
    return described


def _reaches_backward_directly(node: Node) -> bool:
    return _nodes.is_backward_input(node) or isinstance(_nodes.value(node), _torch.BackwardState)


def _saved(
    forward: Builder, backward: Builder, given: list[Node]
) -> tuple[list[Node], list[Node], list[Node]]:
    """Returns the nodes saved for backward: tensors, opaque objects and symbolic scalars."""
    crossing = [node for node in forward.graph.nodes if node in backward.received]
    used = _torch.symbols_in(_nodes.value(node) for node in (*crossing, *given))
    bindings: dict[Any, Node] = {}
    for node in forward.graph.nodes:
        if isinstance(scalar := _nodes.value(node), _nodes.SCALARS):
            for symbol in _torch.symbols_bound_by(scalar) & used:
                bindings.setdefault(symbol, node)
    scalars = [node for node in crossing if isinstance(_nodes.value(node), _nodes.SCALARS)]
    tensors = [node for node in crossing if _nodes.is_tensor(node)]
    kinds = (torch.Tensor, *_nodes.SCALARS)
    objects = [node for node in crossing if not isinstance(_nodes.value(node), kinds)]
    tensors.sort(key=lambda node: bool(node.meta.get(_torch.UNCHECKED)))
    return tensors, objects, list(dict.fromkeys([*bindings.values(), *scalars]))
