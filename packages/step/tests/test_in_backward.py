"""`step_in_backward` on plain autograd. The ordinary loop is the oracle."""

import copy
import io

import pytest
import torch
from torch import nn, optim

from tightfit_step import step_in_backward


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))


def backward(model, seed=0):
    model(
        torch.randn(5, 4, generator=torch.Generator().manual_seed(seed))
    ).square().sum().backward()


def train(model, optimizer, steps, scheduler=None):
    for seed in steps:
        backward(model, seed)
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()


def assert_same(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


class Counting(optim.Optimizer):
    """As some libraries do, it counts its steps in each group."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr, "count": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            if ready := [each for each in group["params"] if each.grad is not None]:
                group["count"] += 1
            for parameter in ready:
                parameter -= parameter.grad * group["lr"] / group["count"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (optim.AdamW, {"foreach": True}),
        (optim.AdamW, {"fused": True}),
        (optim.SGD, {"momentum": 0.9}),
        (optim.Adafactor, {}),
        (optim.NAdam, {}),
        (Counting, {}),
    ],
)
def test_groups_and_a_scheduler_give_the_ordinary_loops_weights(kind, options):
    models = net(), net()
    for model in models:
        groups = [{"params": model[0].parameters(), "lr": 0.1}, {"params": model[2].parameters()}]
        optimizer = kind(groups, lr=0.01, **options)
        if model is models[0]:
            step_in_backward(optimizer)
        train(model, optimizer, range(4), optim.lr_scheduler.ExponentialLR(optimizer, 0.5))
    assert_same(*models)


def test_training_resumes_from_a_saved_state_and_goes_on_after_remove():
    plain, model = net(), net()
    train(plain, optim.AdamW(plain.parameters()), range(6))
    with step_in_backward(first := optim.AdamW(model.parameters())):
        train(model, first, range(2))
        torch.save([model.state_dict(), first.state_dict()], file := io.BytesIO())
    weights, state = torch.load(io.BytesIO(file.getvalue()))
    (model := net()).load_state_dict(weights)
    handle = step_in_backward(second := optim.AdamW(model.parameters()))
    second.load_state_dict(state)
    for seed in (2, 3):
        backward(model, seed)
        assert all(each.grad is None for each in model.parameters())
    handle.remove()
    train(model, second, (4, 5))
    assert_same(model, plain)


def test_a_copy_of_the_model_is_not_updated():
    step_in_backward(optim.SGD((model := net()).parameters()))
    backward(twin := copy.deepcopy(model))
    assert_same(twin, net())
    assert twin[0].weight.grad is not None


def test_a_thawed_parameter_joins_in():
    models = net(), net()
    for model in models:
        model[0].requires_grad_(False)
        optimizer = optim.AdamW(model.parameters())
        if model is models[0]:
            step_in_backward(optimizer)
        train(model, optimizer, [0])
        train(model.requires_grad_(), optimizer, [1, 2])
    assert_same(*models)


def test_accumulation_clipping_and_a_scaler_are_refused():
    step_in_backward(optimizer := optim.SGD((model := net()).parameters()))
    with pytest.raises(RuntimeError, match=r"GradScaler.*No parameter has changed"):
        torch.amp.GradScaler("cpu").scale(model(torch.ones(4)).sum()).backward()
    assert_same(model, net())
    model.zero_grad()
    backward(model)
    with pytest.raises(RuntimeError, match="Clipping by the global norm"):
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    backward(model)
    with pytest.raises(RuntimeError, match="accumulation cannot work"):
        optimizer.step()


def test_what_is_no_suitable_optimizer_is_named():
    model = net()
    with pytest.raises(TypeError, match="the class AdamW"):
        step_in_backward(optim.AdamW)
    with pytest.raises(ValueError, match="LBFGS"):
        step_in_backward(optim.LBFGS(model.parameters()))
    step_in_backward(optim.SGD(model.parameters()))
    with pytest.raises(ValueError, match="another optimizer"):
        step_in_backward(optim.Adam(model.parameters()))
