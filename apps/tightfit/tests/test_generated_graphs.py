"""Generated graphs and scripts, under generated budgets, match eager and hold the budget."""

import pytest
import torch
import torch.nn.functional as F
import training_scripts
from hypothesis import given, settings
from hypothesis import strategies as st
from stack import EAGER

import tightfit
from tightfit_measure import peak

ROWS, WIDTH = 256, 8


def in_place_on_a_view(a, b, w, state):
    result = a * 2
    result[:, ::2].add_(b[:, 1::2]).tanh_()
    return result


def writes_an_input(a, b, w, state):
    result = a * state.cos()
    state.mul_(0.5).add_(b.detach().mean(0))
    return result


def swapped_halves(a, b, w, state):
    left, right = a.chunk(2, 1)
    return torch.cat([right.sin(), left], 1)


def standardised(a, b, w, state):
    variance, mean = torch.var_mean(a, 1, keepdim=True)
    return (b - mean) * (variance + 1).rsqrt()


LAYERS = [
    lambda a, b, w, state: (a @ w).tanh(),
    lambda a, b, w, state: a * b.sigmoid() + a,
    lambda a, b, w, state: a.t().exp2().clamp(max=3).t() - b.view(-1, 2).flip(1).view_as(b),
    lambda a, b, w, state: F.dropout(a, 0.25) + b,
    lambda a, b, w, state: a * torch.rand(WIDTH),
    lambda a, b, w, state: F.layer_norm(a, (WIDTH,), w[0]),
    in_place_on_a_view,
    writes_an_input,
    swapped_halves,
    standardised,
]
PICKS = st.tuples(st.sampled_from(range(len(LAYERS))), st.integers(0, 20))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("examples", "offload"), [(8, "never"), (25, "never"), (25, "auto")])
def test_every_plan_matches_eager_and_fits(examples, offload):
    spec = st.just(EAGER | {"remat": {"offload": offload}})
    programs = given(st.lists(PICKS, min_size=3, max_size=9), st.integers(0, 4), spec)
    settings(max_examples=examples)(programs(check_program))()


def check_program(program, slack, spec):
    torch.compiler.reset()
    torch.manual_seed(0)
    x, w = torch.randn(ROWS, WIDTH), torch.randn(WIDTH, WIDTH, requires_grad=True)

    def function(state):
        values = [x @ w]
        for layer, skip in program:
            values.append(LAYERS[layer](values[-1], values[skip % len(values)], w, state))
        return values[-1].square().mean()

    def outcome(run):
        torch.manual_seed(1)
        loss = run(state := torch.ones(WIDTH))
        return loss.detach(), state, torch.autograd.grad(loss, w), torch.rand(1)

    step = tightfit.compile(function, spec, budget="min", fullgraph=True)
    torch.testing.assert_close(outcome(step), outcome(function), rtol=1e-4, atol=1e-5)
    budget, state = tightfit.report(step).budget + slack * x.nbytes, torch.ones(WIDTH)
    if slack:
        step = tightfit.compile(function, spec, budget=budget, fullgraph=True)
        torch.testing.assert_close(outcome(step), outcome(function), rtol=1e-4, atol=1e-5)
    assert peak(lambda: step(state).backward()) <= budget


@pytest.mark.parametrize("seed", [*range(12), 25, 120, 202, 204, 310, 668, 1021])
@pytest.mark.slow_after(6)
def test_a_whole_training_script_matches_eager_and_holds_its_budget(seed):
    training_scripts.check(seed)
