"""Finds the gradients that may be handed to autograd before the backward ends."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch.fx import GraphModule, Node

from tightfit_graph import _torch
from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._fx import work as _work
from tightfit_graph._fx.values import Values
from tightfit_graph._problem import Handover, Problem


def handing_over(
    joint: GraphModule, problem: Problem, early_gradients: Mapping[int, tuple[int, bool]]
) -> Problem:
    """Returns `problem`, which must have integer sizes, with every wanted and possible handover.

    `early_gradients` maps the position of each argument that wants its gradient early to that
    `Handover`'s `workspace` and `stays`. A gradient waits for the end of the backward if it shares
    its memory, or if its weight does: the backward may still read the weight through another input.
    """
    if not early_gradients:
        return problem
    values, results = Values(joint.graph), _nodes.results(joint.graph)
    owners = _torch.gradient_owners(joint.graph)
    inputs = joint.graph.find_nodes(op="placeholder")
    holders = Counter(values.held_by([results, inputs]))
    sharers = Counter(map(_storage, inputs))
    latest = {problem.storages[index].name: index for index in problem.gradients}
    found, at_the_end = [], max(workspace for workspace, _ in early_gradients.values())
    for position, owner in owners.items() if _can_pause(joint, values, problem) else ():
        result, wanted = results[position], early_gradients.get(_torch.input_position(owner) or 0)
        if not (wanted and isinstance(result, Node) and len(values.needs[result]) == 1):
            continue
        (root,), (weight,), (workspace, stays) = values.needs[result], values.made[owner], wanted
        is_alone = holders[root] == 1 and sharers[_storage(owner)] == 1
        if is_alone and _nodes.value(result).layout == torch.strided:
            size = int(problem.storages[weight].bytes)
            is_adopted = size == problem.storages[root].bytes
            is_adopted &= _work.same_strides(_nodes.value(result), _nodes.value(owner))
            gradient = latest[problem.storages[root].name]
            found.append(Handover(gradient, weight, workspace + size * (not is_adopted), stays))
    epilogue = int(problem.epilogue) + at_the_end * (len(found) < len(early_gradients))
    return replace(problem, handovers=tuple(found), epilogue=epilogue)


def _storage(node: Node) -> object:
    value = _nodes.value(node)
    is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return value.untyped_storage() if is_dense else node


def _can_pause(joint: GraphModule, values: Values, problem: Problem) -> bool:
    """True if the backward may stop between segments to hand gradients over.

    Every gradient then reaches its input through a proxy for that input, and bypasses torch's
    wrapper, so inputs must be plain, and trained ones neither mutated nor returned. Collectives
    rule it out too, since ranks could pause at different places among them.
    """
    owners = _torch.gradient_owners(joint.graph)
    results = enumerate(_nodes.results(joint.graph))
    others = [result for position, result in results if position not in owners]
    written = [_torch.written(node) for node in values.calls]
    exposed = {
        *values.held_by([others, written, [*_torch.inputs_written_after_forward(joint.graph)]])
    }
    return (
        all(map(_torch.is_plain_input, joint.graph.find_nodes(op="placeholder")))
        and exposed.isdisjoint(values.held_by(list(owners.values())))
        and not any(op.collective for op in problem.ops)
    )
