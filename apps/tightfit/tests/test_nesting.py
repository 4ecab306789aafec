"""A budget holds when one compiled thing is put inside another."""

import pytest
import torch
from stack import EAGER, Stack, around, compiled, gradients, plain, rows, training
from torch import nn
from torch.utils.checkpoint import checkpoint

import tightfit
from tightfit_measure import peak

pytestmark = pytest.mark.usefixtures("fresh")


def stock(model):
    return torch.compile(model, backend="aot_eager")


def applied(model, **options):
    tightfit.apply(model, EAGER, **options)
    return model


NESTINGS = {
    "around a function": lambda m, b: compiled(around(compiled(around(m), None)), b),
    "around a larger budget": lambda m, b: compiled(around(compiled(m, "1GiB")), b),
    "applied, in a compiled parent": lambda m, b: stock(nn.Sequential(applied(m, budget=b))),
    "applied, in an applied parent": lambda m, b: applied(nn.Sequential(applied(m)), budget=b),
    "after apply": lambda m, b: compiled(applied(m), b),
    "after torch.compile": lambda m, b: compiled(stock(m), b),
    "inside no budget": lambda m, b: compiled(around(compiled(m, b)), None),
    "inside torch.compile": lambda m, b: stock(around(compiled(m, b))),
    "given to torch.compile": lambda m, b: stock(compiled(around(m), b)),
    "applied, then torch.compile": lambda m, b: stock(applied(m, budget=b)),
}


@pytest.mark.parametrize("nesting", NESTINGS)
@pytest.mark.slow_after(4)
def test_the_budget_holds(nesting):
    model, batch = Stack(4), rows()
    budget, expected = int(0.75 * plain(model, batch).peak), gradients(model, model, batch)
    loss = NESTINGS[nesting](model, budget)
    step = training(model, loss, batch)
    assert peak(lambda: (step(), step())) <= budget + 16  # The product around it is in no budget.
    torch.testing.assert_close(gradients(model, loss, batch), expected)


def test_what_another_backend_saves_is_counted():
    model, batch = Stack(6, breaks=(2, 4)), rows()
    with pytest.raises(tightfit.BudgetError):
        compiled(around(stock(model)), plain(model, batch).peak // 2)(batch)


@pytest.mark.filterwarnings("ignore:Code that Dynamo")
def test_a_checkpoint_between_two_steps_repeats_the_outer_ones_plan():
    model, batch = Stack(2), rows()
    inner = compiled(model, None)
    between = torch.compiler.disable(lambda x: checkpoint(inner, x, use_reentrant=False))
    loss = compiled(around(between), "1GiB")
    torch.testing.assert_close(gradients(model, loss, batch), gradients(model, model, batch))
