"""Which gradients may go to autograd before the backward ends."""

import torch
from splitting import split

from tightfit_graph import handing_over


def traced(function, *inputs):
    compiled, seen = split(function)
    compiled(*inputs)
    return seen.joint, seen.problem


def weight():
    return torch.randn(4, 4, requires_grad=True)


def two_layers(x, first, second):
    return ((x @ first).tanh() @ second).sum()


def test_only_the_gradients_that_are_asked_for_are_handed_over():
    joint, problem = traced(two_layers, torch.randn(2, 4), weight(), weight())
    assert handing_over(joint, problem, {}) == problem
    marked = handing_over(joint, problem, {2: (100, True)})
    (handover,) = marked.handovers
    assert (handover.workspace, handover.stays) == (100, True)
    assert problem.storages[handover.weight].name == "primals_3"
    assert handover.gradient == problem.gradients[1]
    assert marked.epilogue == problem.epilogue


def test_a_gradient_in_another_layout_than_its_weight_has_room_for_a_copy():
    joint, problem = traced(lambda x, w: (x @ w.T.contiguous()).sum(), torch.randn(2, 4), weight())
    (handover,) = handing_over(joint, problem, {1: (100, False)}).handovers
    assert handover.workspace == 100 + 4 * 4 * 4


def test_a_gradient_that_two_weights_share_waits_and_its_hooks_count_at_the_end():
    joint, problem = traced(
        lambda x, a, b: (x @ (a + b)).sum(), torch.randn(2, 4), weight(), weight()
    )
    marked = handing_over(joint, problem, {1: (100, False), 2: (30, False)})
    assert marked.handovers == ()
    assert marked.epilogue == problem.epilogue + 100


def test_a_weight_that_another_input_aliases_keeps_its_gradient_to_the_end():
    first = weight()
    joint, problem = traced(two_layers, first.detach()[:2], first, weight())
    (handover,) = handing_over(joint, problem, {1: (0, True), 2: (0, True)}).handovers
    assert problem.storages[handover.weight].name == "primals_3"
