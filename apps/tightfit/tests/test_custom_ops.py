"""An op that is not torch's runs again only where that is known to be safe."""

import itertools
import random

import numpy as np
import pytest
import torch
from pretrained import labelled, language_model
from stack import EAGER
from torch import nn
from torch.utils.checkpoint import checkpoint

import tightfit

pytestmark = pytest.mark.usefixtures("fresh")
STATE = {}
NUMPYS, TORCHS, PYTHONS = np.random.default_rng(), torch.Generator(), random.Random()


@pytest.fixture(autouse=True)
def restart():
    def restart():
        STATE.update(numpy=np.random.default_rng(0), count=itertools.count(), log=[])
        STATE["torch"] = torch.Generator().manual_seed(0)
        torch.manual_seed(0)
        np.random.seed(0)
        random.seed(0)
        TORCHS.manual_seed(0)
        PYTHONS.seed(0)
        globals()["NUMPYS"] = np.random.default_rng(0)

    restart()
    return restart


def as_op(function):
    schema = "(Tensor x) -> Tensor"
    op = torch.library.custom_op(f"tests::{function.__name__}", mutates_args=(), schema=schema)
    op = op(function)
    op.register_fake(torch.empty_like)
    return op


@as_op
def from_numpy(x):
    return torch.from_numpy(STATE["numpy"].random(x.shape, np.float32))


@as_op
def from_own_generator(x):
    return torch.rand(x.shape, generator=STATE["torch"])


@as_op
def seldom_different(x):
    return x.cos() + (next(STATE["count"]) > 8)


@as_op
def logged(x):
    STATE["log"].append(x.sum())
    return x.cos()


@as_op
def unread(x):
    STATE["log"].append(x.sum())
    return x.clone()


@as_op
def from_global_generators(x):
    return torch.from_numpy(np.random.randn(*x.shape)).float() * random.random() + torch.rand(())


@as_op
def from_named_generators(x):
    return torch.rand(x.shape, generator=TORCHS) * PYTHONS.random() + NUMPYS.random()


@as_op
def plain(x):
    return x.cos() * torch.rand_like(x)


def tower(op, around=lambda layer, *given: layer(*given)):
    torch.manual_seed(0)
    model = nn.ModuleList(nn.Linear(16, 16) for _ in range(6))

    def layer(linear, h):
        return (linear(h) * op(h.detach())).tanh()

    def loss(h):
        for linear in model:
            h = around(layer, linear, h)
        return h.square().sum()

    return model, loss, torch.randn(2048, 16)


def actions(step, op):
    rows = (row for graph in tightfit.report(step).graphs for row in graph.decisions)
    return {row.action for row in rows if row.what == f"tests.{op}"}


def assert_like_eager(op, spec, restart):
    model, loss, x = tower(op)

    def two_steps(step):
        restart()
        found = [torch.autograd.grad(step(x), [*model.parameters()]) for _ in range(2)]
        return found, STATE["log"], next(STATE["count"])

    step = tightfit.compile(loss, spec, budget="min")
    torch.testing.assert_close(two_steps(step), two_steps(loss), rtol=1e-3, atol=1e-3)
    return step


@pytest.mark.parametrize("spec", [EAGER, pytest.param(None, marks=pytest.mark.slow)])
@pytest.mark.parametrize("op", [from_numpy, from_own_generator, seldom_different, logged])
def test_an_op_with_a_state_or_an_effect_does_what_it_does_in_eager(op, spec, restart):
    assert_like_eager(op, spec, restart)


@pytest.mark.parametrize("spec", [EAGER, pytest.param(None, marks=pytest.mark.slow)])
def test_a_call_whose_result_is_not_read_still_happens(spec, restart):
    def op(x):
        unread(x)
        return x.cos()

    assert_like_eager(op, spec, restart)


@pytest.mark.parametrize("run_once", [[], ["tests::plain"]])
def test_a_plain_op_is_replayed_unless_it_is_listed(run_once, restart):
    step = assert_like_eager(plain, EAGER | {"remat": {"run_once": run_once}}, restart)
    assert ("recomputed" in actions(step, "plain")) != bool(run_once)


@pytest.mark.parametrize("spec", [EAGER, pytest.param(None, marks=pytest.mark.slow)])
@pytest.mark.parametrize("op", [from_global_generators, from_named_generators])
def test_draws_from_generators_that_the_code_names_are_replayed(op, spec, restart):
    step = assert_like_eager(op, spec, restart)
    assert "recomputed" in actions(step, op._name)


def test_any_op_is_recomputed_inside_the_scripts_checkpoint():
    _, loss, x = tower(logged, lambda *call: checkpoint(*call, use_reentrant=False))
    step = tightfit.compile(loss, EAGER, budget="min")
    step(x)
    assert "recomputed" in actions(step, "logged")


@pytest.mark.parametrize("is_checkpointed", [True, False])
def test_a_checkpoint_that_was_taken_over_counts_too(is_checkpointed):
    class Gate(nn.Module):
        def forward(self, h):
            return h * logged(h.detach())

    model = language_model(num_hidden_layers=2, use_cache=False, intermediate_size=256)
    for layer in model.model.layers:
        layer.mlp.act_fn = Gate()
    if is_checkpointed:
        model.gradient_checkpointing_enable()
    tightfit.apply(model, EAGER | {"remat": {"tile": False}}, budget="min")
    model(**labelled(2, 64)).loss.backward()
    assert (len(STATE["log"]) > 2) == is_checkpointed


def test_a_custom_function_that_returns_a_view_gets_its_gradient():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.flatten().square().view(x.shape)

        @staticmethod
        def backward(ctx, incoming):
            return 2 * ctx.saved_tensors[0] * incoming

    def two_views(x):
        result = Square.apply(x)
        return result[1:], result

    x = torch.randn(4, 4, requires_grad=True)
    tightfit.compile(two_views, EAGER)(x)[1].sum().backward()
    torch.testing.assert_close(x.grad, 2 * x.detach())
