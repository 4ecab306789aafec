"""Runs one call of a compiled graph as a link."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from tightfit_chain import _torch
from tightfit_chain._plan.visits import Sizes, Subject
from tightfit_chain._run.ledger import Call
from tightfit_chain._run.step import Step
from tightfit_chain._saved.hold import Forward
from tightfit_step import mark_planned, stand_in_of, with_node

_Call = Callable[..., Any]


class Compiled(NamedTuple):
    """One plan of a graph."""

    run: _Call
    """The function for a first run, with the checks that belong to its backward."""
    bare: _Call
    on_node: Callable[[Any], None]


class Graph(Subject, Protocol):
    """A traced graph. Sets hold positions among its inputs."""

    has_backward: bool
    has_effects: bool
    """True if its forward may do more than write to its inputs and draw torch's numbers."""
    written: frozenset[int]
    unsaved: frozenset[int]
    """What eager would not save, so that the script may change it before backward."""
    reread: frozenset[int]
    """Those of them that plans read in backward all the same, since the step makes them."""

    def sizes(self, inputs: Sequence[Any]) -> Sizes: ...

    def compiled(self, plan: Hashable, inputs: Sequence[Any]) -> Compiled | None:
        """Returns a plan's function. None means that the trace does not hold for these inputs."""

    def trace_again(self, *inputs: Any) -> Any: ...


def first_plan(step: Step, graph: Graph, inputs: Sequence[Any]) -> Hashable:
    """Returns the plan to compile for a graph that has just been traced."""
    return step.ledger.choose(_call(step, graph, inputs)).option.plan


def run_graph(step: Step, graph: Graph, given: Sequence[Any]) -> Any:
    ledger, inputs = step.ledger, list(given)
    step.fetch(inputs)
    for position in graph.reread:
        if not ledger.is_fresh(inputs[position]):
            inputs[position] = _torch.clone_with_strides(inputs[position])
    for position in graph.written:
        if _torch.is_dense(inputs[position]):
            step.before_write(inputs[position])
    with ledger.unmetered():
        call = _call(step, graph, inputs)
        choice = ledger.choose(call)
        if compiled := graph.compiled(choice.option.plan, inputs):
            boxes = ledger.enter(call, choice)
            exposed = graph.unsaved - boxes.keys() - _lent(step, inputs)
            forward = Forward(compiled.bare, inputs, boxes, exposed, step.sharded.readying(inputs))
            step.has_effects |= graph.has_effects
            with forward.tape:
                outputs, node = with_node(compiled.run, inputs)
            if node:
                mark_planned(node)
                compiled.on_node(node)
                node.register_hook(_without_bases)
                ledger.hold.forward = forward if graph.can_rerun else None
            ledger.leave(choice.option, outputs, node)
            return outputs
    return graph.trace_again(*given)


def _lent(step: Step, inputs: Sequence[Any]) -> set[int]:
    """Returns the positions of the weights that are emptied, and filled again in backward."""
    return step.sharded.gathered(inputs) | {i for i, x in enumerate(inputs) if stand_in_of(x)}


def _without_bases(gradients: Sequence[Any], _: object) -> tuple[Any, ...]:
    """Lets autograd add a tied weight's next term in place. It would copy a view to do that."""
    return tuple(x if x is None or x.requires_grad else x.detach() for x in gradients)


def _call(step: Step, graph: Graph, inputs: Sequence[Any]) -> Call:
    ledger, has_backward = step.ledger, graph.has_backward
    tensors = (each for each in inputs if isinstance(each, torch.Tensor))
    leaves = [each for each in tensors if each.requires_grad and each.is_leaf and has_backward]
    exposed = (inputs[i] for i in graph.unsaved - graph.reread - _lent(step, inputs))
    copies = sum(each.nbytes for each in exposed if not ledger.is_fresh(each))
    return Call(
        step.name, graph, graph.sizes(inputs), inputs, leaves, has_backward, copies, graph.written
    )
