"""`step_in_backward` on plain autograd. The ordinary loop is the oracle."""

import copy
import gc
import io
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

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


class ByPosition(optim.Optimizer):
    """As bitsandbytes does, it looks a parameter's settings up by its place."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})
        self.shares = {(0, 1): 0.1, (1, 0): 0.5}

    @torch.no_grad()
    def step(self):
        for row, group in enumerate(self.param_groups):
            for column, each in enumerate(group["params"]):
                if each.grad is not None:
                    each.mul_(0.9).sub_(each.grad * group["lr"] * self.shares.get((row, column), 1))


class Clipping(optim.SGD):
    def step(self):
        nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 1.0)
        super().step()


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
        (ByPosition, {}),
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
    backward(model)
    with pytest.raises(RuntimeError, match="accumulation cannot work"):
        optimizer.step()


def test_what_is_no_suitable_optimizer_is_named():
    model = net()
    with pytest.raises(TypeError, match="the class AdamW"):
        step_in_backward(optim.AdamW)
    with pytest.raises(ValueError, match="LBFGS"):
        step_in_backward(optim.LBFGS(model.parameters()))
    with pytest.raises(ValueError, match="Clipping uses them all together"):
        step_in_backward(Clipping(model.parameters(), lr=0.0))
    step_in_backward(optim.SGD(model.parameters()))
    with pytest.raises(ValueError, match="another optimizer"):
        step_in_backward(optim.Adam(model.parameters()))


def clamp_by_hand(model, _):
    for each in model.parameters():
        if each.grad is not None:
            each.grad.clamp_(-0.1, 0.1)


def clip_in_two_calls(model, _):
    norm = nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None])
    nn.utils.clip_grads_with_norm_(model.parameters(), 0.1, norm)


CONFLICTS = {
    "clamp_by_hand .*uses a parameter's .grad": clamp_by_hand,
    "clip_in_two_calls|Clipping": clip_in_two_calls,
    "Clipping": lambda model, _: nn.utils.clip_grad_value_(model.parameters(), 0.1),
    "uses a parameter's .grad": lambda model, _: setattr(model[0].bias, "grad", torch.ones(8)),
    "uses a parameter's .data": lambda model, _: model[0].bias.data.mul_(0.5),
    "A parameter was changed": lambda model, _: model[0].bias.detach().mul_(0.5),
    "Module.zero_grad .*discards": lambda model, _: model.zero_grad(),
    "Optimizer.zero_grad .*discards": lambda _, optimizer: optimizer.zero_grad(),
    "lr in group 0 went": lambda _, optimizer: optimizer.param_groups[0]["lr"].mul_(2),
    "betas in group 0 went": lambda _, optimizer: optimizer.param_groups[0].update(betas=(0, 0)),
    "state went": lambda _, optimizer: optimizer.state.clear(),
    "Several backward passes": lambda model, _: backward(model),
}


@pytest.mark.parametrize("place", ["loop", "hook", "closure"])
@pytest.mark.parametrize("earlier_steps", [0, 1])
@pytest.mark.parametrize("cause", CONFLICTS)
def test_work_between_backward_and_step_is_named_and_the_next_step_runs(
    cause, earlier_steps, place
):
    model = net()
    step_in_backward(optimizer := optim.Adam(model.parameters(), torch.tensor(0.01)))
    train(model, optimizer, range(earlier_steps))

    def work(*_):
        CONFLICTS[cause](model, optimizer)

    def closure():
        backward(model)
        if place != "hook":
            work()

    hook = optimizer.register_step_pre_hook(work if place == "hook" else lambda *_: None)
    with pytest.raises(RuntimeError, match=f"({cause}).*do not call step_in_backward"):
        optimizer.step(closure if place == "closure" else closure())
    hook.remove()
    model.zero_grad()
    train(model, optimizer, [0])


def both_ways(program, kind=optim.AdamW, make=net):
    models = make(), make()
    with step_in_backward(optimizer := kind(models[0].parameters(), 0.1)):
        program(models[0], optimizer)
    program(models[1], kind(models[1].parameters(), 0.1))
    assert_same(*models)


def test_harmless_work_between_backward_and_step_is_allowed():
    def program(model, optimizer):
        optimizer.register_step_post_hook(lambda *_: model[0].weight.data.clamp_(-0.3, 0.3))
        model[2].weight.register_post_accumulate_grad_hook(lambda p: (p.grad.clamp_(0, 1), None)[1])
        for seed in range(3):
            backward(model, seed)
            assert model[0].bias.grad is None or model[0].bias.grad.any()
            optimizer.param_groups[0]["lr"] *= 1.0
            optimizer.step()
            model.zero_grad()
            optimizer.step(closure=lambda: backward(model))
            optimizer.zero_grad()

    both_ways(program)


@pytest.mark.parametrize("spoiled", [0, 2])
def test_a_step_that_is_skipped_for_a_nan_changes_nothing(spoiled):
    def program(model, optimizer):
        for number in range(3):
            optimizer.zero_grad()
            (
                loss := model(torch.ones(4) * (number - spoiled or torch.nan)).square().sum()
            ).backward()
            if loss.isfinite():
                optimizer.step()

    both_ways(program)


def test_a_step_on_a_nan_and_a_last_step_that_is_skipped_are_refused():
    handle = step_in_backward(optimizer := optim.SGD((model := net()).parameters()))
    (model(torch.ones(4)).sum() * torch.nan).backward()
    with pytest.raises(RuntimeError, match="inf or NaN"):
        optimizer.step()
    assert_same(model, net())
    backward(model)
    with pytest.raises(RuntimeError, match=r"last backward.* was skipped"):
        handle.remove()


def test_inner_backwards_are_one_step_unless_two_reach_one_parameter():
    def program(model, optimizer, layers=(0, 1, 2)):
        for _ in range(3):
            x = torch.ones(4, requires_grad=True)
            for index in layers:
                x = checkpoint(model[index], x, use_reentrant=True)
            x.square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    both_ways(program, Counting)
    with pytest.raises(RuntimeError, match="Inner backwards"):
        both_ways(lambda *given: program(*given, layers=(0, 2, 0, 2)))


@pytest.mark.parametrize("kind", [optim.AdamW, partial(optim.AdamW, foreach=True), ByPosition])
@pytest.mark.parametrize("is_trained", [True, False])
def test_parameters_that_share_memory_wait_for_the_end_of_backward(kind, is_trained):
    def tied():
        model = nn.Sequential(nn.Linear(4, 4), *net())
        model[1].weight = nn.Parameter(model[3].weight.data.t(), is_trained)
        model[0].load_state_dict({"weight": torch.eye(4), "bias": torch.ones(4)})
        return model

    both_ways(lambda model, optimizer: train(model, optimizer, range(3)), kind, tied)


@pytest.mark.parametrize("alias", [torch.Tensor.detach, lambda weight: weight.data])
def test_a_weight_that_was_read_earlier_without_a_gradient_waits_too(alias):
    def program(model, optimizer):
        hidden = model[0](torch.ones(4))
        model[2](hidden + hidden @ alias(model[2].weight).t() @ torch.ones(4, 8)).sum().backward()
        optimizer.step()

    both_ways(program, optim.SGD)


def test_removing_the_last_one_leaves_torch_as_it_was():
    def read():
        return [dict(vars(x)) for x in (nn.Parameter, torch.autograd, torch.amp.GradScaler)]

    optimizers = [optim.SGD(net().parameters()) for _ in range(2)]
    while gc.collect():  # The other tests' optimizers.
        pass
    before = read()
    first, second = map(step_in_backward, optimizers)
    first.remove()
    assert read() != before
    second.remove()
    assert read() == before
