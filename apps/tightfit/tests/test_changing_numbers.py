"""Python floats and sizes that change from step to step."""

import pytest
import torch
import torch.nn.functional as F
from stack import EAGER, Block, rows

import tightfit

pytestmark = pytest.mark.usefixtures("fresh")

opaque = torch.compiler.disable(lambda x: x)


def beside(tensor, h):
    """The graph that makes `tensor` ends here."""
    return opaque(tensor).float().mean() * h.square().mean()


LOSSES = {
    "weight": lambda h, beta: h.square().mean() + beta * h.abs().mean(),
    "only_a_size": lambda h, _: beside(torch.arange(opaque(len(h))), h),
    "a_size_that_divides": lambda h, _: h.view(len(h) // 4, -1).tanh().sum(1).square().mean(),
    "a_negative_size": lambda h, _: beside(torch.arange(opaque(len(h) - 400) + 500), h),
    "weight_and_slope": lambda h, beta: beta * F.leaky_relu(h, beta).mean(),
    "weight_in_two_graphs": lambda h, beta: (opaque(h * beta).square() / beta).mean(),
}


@pytest.mark.filterwarnings("ignore:Code that Dynamo did not compile")
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("dynamic", [True, None])
@pytest.mark.slow_after(4)
def test_new_plans_have_eagers_gradients(name, dynamic):
    def program(wrap):
        torch.manual_seed(0)
        model = Block(16)
        step = wrap(lambda x, beta: LOSSES[name](model(x), beta))
        for number, count in enumerate([64, 72, 200], 1):
            step(rows(count), 0.1 * number).backward()
        return [each.grad for each in model.parameters()]

    ours = program(lambda f: tightfit.compile(f, EAGER, budget="8MiB", dynamic=dynamic))
    torch.testing.assert_close(ours, program(lambda f: f))


def test_a_float_that_each_trace_fixes_is_named_at_the_limit(monkeypatch):
    monkeypatch.setattr("tightfit._backend.compilations._MOST", 2)
    x = rows(4).requires_grad_()
    with torch._dynamo.config.patch(recompile_limit=2):
        step = tightfit.compile(lambda x, slope: F.leaky_relu(x, slope).sum(), EAGER, budget="1MiB")
        step(x, 0.1), step(x, 0.2)
        with pytest.warns(UserWarning, match=r"uncompiled.*slope.*pass it as a tensor"):
            torch.testing.assert_close(step(x, 0.3), F.leaky_relu(x, 0.3).sum())
