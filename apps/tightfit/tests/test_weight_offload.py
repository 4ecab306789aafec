"""A model that is larger than its total trains to the plain loop's weights."""

import copy
import errno
import io
import os
import signal

import pytest
import torch
from stack import EAGER
from streaming import (
    MIB,
    WIDTH,
    Block,
    Model,
    adamw,
    assert_same_gradients,
    assert_same_weights,
    away,
    batch,
    pair,
    size,
    train,
)
from torch import nn

import tightfit
from tightfit_graph import is_away, pool_of
from tightfit_measure import peak

pytestmark = pytest.mark.usefixtures("fresh")
slow = pytest.mark.slow


def test_half_the_weights_size_holds_the_job_and_gives_the_plain_loops_weights():
    plain, model = pair(Model())
    train(plain, adamw(plain.parameters()))
    optimizer = adamw(model.parameters())
    assert peak(lambda: train(model, optimizer)) <= size(model) // 2
    assert_same_weights(model, plain)
    figures, pool = tightfit.report(model).offloaded, pool_of(torch.device("cpu"))
    assert figures.weights == sum(each.nbytes for each in away(model)) > size(model) // 2
    assert pool.size <= 1.1 * (figures.weights + figures.gradients + figures.state)
    assert "On the host" in str(tightfit.report(model))


def test_the_report_gives_the_bytes_that_an_update_moves():
    _, model = pair(Model())
    train(model, optimizer := adamw(model.parameters()), steps=range(2))
    copier = tightfit._api._owner_of(model).tracker.residence.host.copier
    before = copier.fetched, copier.sent
    train(model, optimizer, steps=range(1))
    figures = tightfit.report(model).offloaded
    parked = figures.parked * figures.micro_batches
    moved = copier.fetched - before[0] + parked, copier.sent - before[1] + parked
    assert moved == pytest.approx((figures.fetched, figures.sent), rel=0.02)


class Counting(torch.optim.Optimizer):
    """It is not torch's, counts its steps itself, and knows its parameters by identity."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 1e-2, "count": 0})
        self.rates = {x: 1 + i % 3 for i, x in enumerate(self.param_groups[0]["params"])}

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            group["count"] += 1
            for each in (x for x in group["params"] if x.grad is not None):
                mean = self.state[each].setdefault("mean", torch.zeros_like(each))
                self.state[each]["mean"] = mean = mean.lerp(each.grad, 1 / group["count"])
                each.data = each.data - group["lr"] * self.rates[each] * mean


class Decaying(torch.optim.SGD):
    @torch.no_grad()
    def step(self, closure=None):
        torch.optim.SGD([torch.zeros(1)])  # From now on torch hooks the base class's step too.
        super().step(closure)
        self.steps = getattr(self, "steps", 0) + 1
        for each in (x for x in self.param_groups[0]["params"] if x.grad is not None):
            each.mul_(1 - 0.1 / self.steps)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    "make",
    [
        Counting,
        Decaying,
        lambda x: torch.optim.Adagrad(x, eps=1e-3),
        lambda x: adamw(x, fused=True),
        lambda x: adamw(x, foreach=True, amsgrad=True),
        lambda x: torch.optim.SGD(x, lr=0.1, momentum=0.9, nesterov=True),
        lambda x: torch.optim.NAdam(x, eps=1e-3),
        torch.optim.ASGD,
        lambda x: torch.optim.Adafactor(x, eps=(1e-3, 1e-3)),
    ],
)
def test_other_optimizers_give_the_plain_loops_weights_and_state(make):
    plain, model = pair(Model(), share=0.7)
    theirs, ours = make(plain.parameters()), make(model.parameters())
    train(plain, theirs)
    train(model, ours)
    assert_same_weights(model, plain)
    torch.testing.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])


class Coupled(torch.optim.SGD):
    def step(self, closure=None):
        weights = [x for x in self.param_groups[0]["params"] if x.grad is not None]
        nn.utils.clip_grad_norm_(weights, 1e-2)
        return super().step(closure)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("kind", [Coupled, torch.optim.LBFGS])
def test_an_optimizer_that_couples_its_parameters_is_refused_before_any_change(kind):
    plain, model = pair(Model())
    optimizer = kind(model.parameters())
    with pytest.raises(ValueError, match="all its parameters together"):
        optimizer.step(lambda: model(batch(0)).backward())
    assert_same_weights(model, plain, rtol=0, atol=0)


def test_a_scaler_skips_a_step_and_hooks_and_closures_see_the_gradients():
    def run(model):
        optimizer, scaler, seen = adamw(model.parameters()), torch.amp.GradScaler("cpu"), []

        def note(*_):
            seen.append(model.blocks[3].up.weight.grad.mul_(0.5).sum())

        optimizer.register_step_pre_hook(note), optimizer.register_step_post_hook(note)
        for step in range(3):
            scaler.scale(model(batch(step)) * (torch.inf if step == 1 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad(set_to_none=False)
        optimizer.step(lambda: model(batch(5)).backward())
        return seen, scaler.get_scale()

    plain, model = pair(Model())
    torch.testing.assert_close(run(model), run(plain))
    assert_same_weights(model, plain)


def test_saving_resuming_evaluating_and_removing_see_current_values():
    plain, model = pair(Model())
    theirs, ours = adamw(plain.parameters()), adamw(model.parameters())
    train(plain, theirs, steps=range(1))
    train(model, ours, steps=range(1))
    torch.save((model.state_dict(), ours.state_dict()), file := io.BytesIO())
    weights, state = torch.load(io.BytesIO(file.getvalue()))
    _, resumed = pair(Model())
    resumed.load_state_dict(weights)
    (ours := adamw(resumed.parameters())).load_state_dict(state)
    train(plain, theirs, steps=range(1, 3))
    train(resumed, ours, steps=range(1, 3))
    assert is_away(ours.state[away(resumed)[0]]["exp_avg"])
    with torch.inference_mode():
        torch.testing.assert_close(resumed(batch(9)), plain(batch(9)))
    tightfit.remove(resumed)
    assert not away(resumed)
    train(plain, theirs, steps=range(1))
    train(resumed, ours, steps=range(1))
    assert_same_weights(resumed, plain)


def test_gradients_are_right_in_any_order_of_forwards_and_backwards():
    def run(model):
        penalty = model.blocks[5].up.weight.square().sum()
        (model(batch(0)) * model(batch(1)) + penalty).backward()
        kept = model.blocks[5].up.weight.grad
        model.zero_grad()
        loss = model(batch(2))
        with torch.no_grad():
            model(batch(3))
        loss.backward(retain_graph=True)
        loss.backward()
        return kept

    plain, model = pair(Model(is_tied=False), share=1)
    torch.testing.assert_close(run(model), run(plain))
    assert_same_gradients(model, plain)


class Clamping(Block):
    def forward(self, h):
        self.up.weight.data.clamp_(-0.05, 0.05)
        return super().forward(h)


class Uncompiled(Clamping):
    forward = torch.compiler.disable(Clamping.forward)


class Broken(Block):
    def forward(self, h):
        wide = self.up(self.norm(h))
        torch._dynamo.graph_break()
        return h + self.down(wide.tanh())


class OutOfTurn(Model):
    def forward(self, tokens):
        h = self.table(tokens) + self.blocks[7].up.weight[0]
        for block in (*self.blocks[:20:2], self.blocks[2]):
            h = block(h)
        return (h @ self.table.weight.T).logsumexp(-1).mean() + self.blocks[1].down.weight.norm()


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    "make", [OutOfTurn, lambda: Model(Uncompiled), lambda: Model(Clamping), lambda: Model(Broken)]
)
def test_a_model_may_write_its_weights_break_its_graphs_and_read_out_of_turn(make):
    plain, model = pair(make(), share=1)
    train(plain, adamw(plain.parameters()), steps=range(2))
    train(model, adamw(model.parameters()), steps=range(2))
    assert away(model)
    assert_same_weights(model, plain)


def test_what_cannot_be_right_is_refused():
    plain, model = pair(Model())
    hooked, seen = model.blocks[0].up.weight, []
    hooked.register_hook(seen.append)
    weight = model.blocks[-1].up.weight
    with pytest.raises(RuntimeError, match="cannot be asked for an offloaded weight"):
        torch.autograd.grad(model(batch(0)), [weight], allow_unused=True)
    model(batch(0)).backward()
    plain(batch(0)).backward()
    assert not is_away(hooked)
    torch.testing.assert_close(seen, [plain.blocks[0].up.weight.grad])
    loss = model(batch(0))
    with torch.no_grad():
        weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    del loss
    with torch.autograd.graph.save_on_cpu(), pytest.raises(RuntimeError, match="cannot be fetched"):
        model(batch(0))


def test_the_host_budget_is_checked_before_anything_moves():
    _, model = pair(Model(), spec=EAGER | {"remat": {"host_budget": "8MiB"}})
    with pytest.raises(RuntimeError, match=r"would keep 2\d\.\d MiB on the host.*8\.0 MiB"):
        model(batch(0))
    assert not away(model)


@pytest.fixture
def as_in_a_terminal():
    """A job that a shell starts in the background ignores interrupts."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("as_in_a_terminal")
def test_an_update_is_finished_after_an_interrupt_and_reported_after_a_full_disk(monkeypatch):
    plain, model = pair(Model())
    train(plain, adamw(plain.parameters()), steps=range(1))
    reserve, calls = os.posix_fallocate, []

    def failing(*given):
        calls.append(given)
        if len(calls) == 20:
            fail()
        reserve(*given)

    def update_fails():
        optimizers.append(optimizer := adamw(model.parameters()))
        optimizer.register_step_pre_hook(lambda *_: monkeypatch.setattr(os, name, failing))
        train(model, optimizer, steps=range(1))

    def fill_up():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    optimizers, name, fail = [], "posix_fallocate", lambda: signal.raise_signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        update_fails()
    assert_same_weights(model, plain)
    monkeypatch.undo()
    fail, calls[:] = fill_up, []
    with pytest.raises(RuntimeError, match=r"stopped partway.*Up to \d+ of its") as raised:
        update_fails()
    assert "No space left" in str(raised.value.__cause__)
    with pytest.raises(RuntimeError, match="stopped partway"):
        model(batch(0))


@slow
def test_a_total_that_holds_the_job_moves_nothing_and_a_larger_one_never_moves_more():
    moved = []
    for share in 0.5, 1, 2, 3, 4, 4.4, 5:
        _, model = pair(Model(), share=share)
        optimizer = adamw(model.parameters())
        train(model, optimizer, steps=range(1))
        assert peak(lambda: train(model, optimizer)) <= share * size(model)  # noqa: B023
        figures = tightfit.report(model).offloaded
        moved.append(figures.weights if figures else 0)
    assert moved == sorted(moved, reverse=True)
    assert len(set(moved)) >= 6
    assert tightfit._api._owner_of(model).tracker.residence.host.copier.fetched == 0


def test_a_larger_batch_sends_weights_away_and_a_frozen_model_keeps_what_fits():
    model = Model().requires_grad_(False)
    for block in model.blocks:
        block.norm.requires_grad_(True)
    plain, model = pair(model, share=0.9)
    counts = []
    for length in 8, 8, 96:
        for each in model, plain:
            each(batch(0, length)).backward()
        counts.append(len(away(model)))
    assert_same_gradients(model, plain)
    assert 0 < counts[1] < counts[2] <= counts[0]


@slow
def test_a_refusal_names_offload_only_where_that_fits():
    def refusal(total, **options):
        step = tightfit.compile(model := Model(), EAGER, total=total, **options)
        with pytest.raises(tightfit.BudgetError) as raised:
            train(step, adamw(model.parameters()))
        return str(raised.value)

    assert 'offload="auto"' in refusal(4 * MIB)
    assert 'offload="auto"' not in refusal(MIB // 2)
    assert "for offloaded weights" in refusal(MIB // 2, offload="auto")


@pytest.mark.parametrize("given", [{"device": "gpu"}, {"device": "meta"}, {"offload": True}])
def test_a_bad_device_or_offload_is_a_clear_error(given):
    with pytest.raises(ValueError, match=r'Pass "cuda" or "cpu"|auto'):
        tightfit.apply(nn.Linear(WIDTH, WIDTH), total="1GiB", **given)


@slow
def test_a_function_a_copy_and_a_saved_model_offload_too():
    plain = copy.deepcopy(model := Model())
    total = size(model) // 2
    step = tightfit.compile(lambda x: model(x) * 2, EAGER, total=total, offload="auto")
    step(batch(0)).backward()
    (plain(batch(0)) * 2).backward()
    assert away(model)
    assert_same_gradients(model, plain)
    _, model = pair(Model())
    loss = model(batch(0)).detach()
    torch.save(model, file := io.BytesIO())
    for other in copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        torch.testing.assert_close(other(batch(0)), loss)
        assert away(other)


@slow
def test_a_step_that_calls_backward_itself_is_refused():
    model = Model()
    step = tightfit.compile(
        lambda x: model(x).backward(), EAGER, total=size(model) // 2, offload="auto"
    )
    with pytest.raises(RuntimeError, match="calls backward itself"):
        step(batch(0))


class Hidden(Model):
    def forward(self, tokens):
        h = self.table(tokens)
        for block in self.blocks:
            h = block(h)
        return h


@slow
def test_the_weights_leave_room_for_code_after_the_call():
    _, model = pair(Hidden(), share=2)
    optimizer = torch.optim.SGD(model.parameters())

    def run():
        for step in range(3):
            model(batch(step)).repeat(1, 1, 96).tanh().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    assert peak(run) <= 2 * size(model)
    assert 0 < len(away(model)) < 48


@slow
def test_an_update_that_needs_a_whole_weight_makes_room_or_is_refused():
    class Wasteful(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self, closure=None):
            for each in (x for x in self.param_groups[0]["params"] if x.grad is not None):
                each -= 0.1 * each.grad.expand(self.defaults["copies"], *each.shape).clone().mean(0)

    plain, model = pair(Model(), share=1)
    train(plain, Wasteful(plain.parameters(), {"copies": 18, "lr": 1}), steps=range(2))
    optimizer = Wasteful(model.parameters(), {"copies": 18, "lr": 1})
    assert peak(lambda: train(model, optimizer, steps=range(2))) <= size(model)
    with pytest.raises(tightfit.BudgetError, match="Wasteful's update needs"):
        train(model, Wasteful(model.parameters(), {"copies": 64, "lr": 1}))
    assert_same_weights(model, plain)
