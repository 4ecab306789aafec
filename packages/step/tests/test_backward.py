"""Gates, the check of writes through `.data`, and the patches that they need."""

import gc
import types
import weakref

import pytest
import torch
from plans import Node

from tightfit_graph import SavedByEager
from tightfit_step import (
    Tracker,
    checking_data_writes,
    deferred,
    gated,
    install_patch,
    release_patches,
    replace_attribute,
    sparing_weights,
)


def test_autograd_takes_each_segments_gradients_before_the_next_segment_runs():
    events, weights = [], [torch.ones(2, requires_grad=True) for _ in range(2)]

    def program(_):
        for position in (1, 0):
            events.append(f"segment {position}")
            yield {position: torch.full([2], position + 5.0)}

    class Compiled(Node):
        @staticmethod
        def backward(ctx, gradient):
            return tuple(deferred(program, 2)([gradient]))

    for position, weight in enumerate(weights):
        weight.register_hook(lambda _, position=position: events.append(f"hook {position}"))
    segments = [{"results": [position], "arguments": [position]} for position in (1, 0)]
    (loss,) = gated(lambda *inputs: [Compiled.apply(*inputs)], segments)(*weights)
    loss.backward()
    assert events == ["segment 1", "hook 1", "segment 0", "hook 0"]
    assert [weight.grad[0] for weight in weights] == [5, 6]


@pytest.mark.parametrize("how", ["in place", "replaced", "equal", "read"])
def test_a_backward_is_refused_after_a_saved_weight_has_changed_through_data(how):
    (tracker := Tracker(None)).adopt()
    weight = torch.ones(2, requires_grad=True)
    saved = SavedByEager(inputs=[0], moved_inputs=[0], moved_outputs=[])
    (loss,) = checking_data_writes(lambda x: [Node.apply(x)], saved, [])(weight)
    if how == "in place":
        weight.data.mul_(2)
    elif how != "read":
        weight.data = weight.data * (2 if how == "replaced" else 1)
    if how in ("equal", "read"):
        loss.backward()
        assert weight.grad is not None
    else:
        with pytest.raises(RuntimeError, match=r"changed through `\.data`"):
            loss.backward()
    tracker.close()


class User:
    pass


def test_a_patch_is_installed_once_and_undone_with_its_last_user():
    events, users = [], [User(), User()]

    def install():
        events.append("install")
        return lambda: events.append("undo")

    for user in users:
        install_patch(install, user, install)
    release_patches(users[0])
    assert events == ["install"]
    release_patches(users[1])
    assert events == ["install", "undo"]


def test_a_replaced_attribute_also_comes_back_when_its_user_is_collected():
    target, user = types.ModuleType("library"), User()
    target.size = 1
    replace_attribute(user, target, "size", lambda original: original + 1)
    assert target.size == 2
    del user
    gc.collect()
    assert target.size == 1


def test_a_backward_that_raises_keeps_nothing_while_its_loss_lives():
    weight, held = torch.ones(2, requires_grad=True), []

    def program(_):
        held.append(weakref.ref(activation := torch.ones(2)))
        yield {0: torch.ones(2)}
        yield {1: activation}

    class Compiled(Node):
        @staticmethod
        def backward(ctx, gradient):
            return tuple(deferred(program, 2)([gradient]))

    weight.register_hook(lambda _: 1 / 0)
    segments = [{"results": [position], "arguments": [position]} for position in (0, 1)]
    other = torch.ones(2, requires_grad=True)
    (loss,) = gated(lambda *inputs: [Compiled.apply(*inputs)], segments)(weight, other)
    with pytest.raises(ZeroDivisionError):
        loss.backward()
    other.sum().backward()  # The engine holds a task that has raised until the next.
    gc.collect()
    assert held[0]() is None


def test_saved_tensor_hooks_get_no_weight_and_a_change_to_one_is_refused():
    weight, x, packed = torch.nn.Parameter(torch.ones(2)), torch.ones(2, requires_grad=True), []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: packed.append(t) or t, lambda t: t)
    with hooks, sparing_weights([weight, x]):
        loss = (weight * x).sum()
    assert [each.data_ptr() for each in packed] == [x.data_ptr()]
    loss.backward(retain_graph=True)
    weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()
