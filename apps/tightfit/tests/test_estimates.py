"""Memory that is hard to count: it is close to the measured, and no overrun passes in silence."""

import pytest
import torch
from stack import EAGER, Stack, compiled, rows, training
from torch import nn
from torch.utils.checkpoint import checkpoint

import tightfit
from tightfit_measure import peak

pytestmark = [pytest.mark.usefixtures("fresh"), pytest.mark.filterwarnings("ignore:Code that Dyn")]


def settled_peak(model, loss, batch):
    step = training(model, loss, batch)
    step()
    step()
    return peak(step)


def mean_of(model):
    return lambda x: model(x).square().mean()


class Dequantising(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, codes, scales):
        ctx.packed = codes, scales
        return x @ (codes * scales).T

    @staticmethod
    def backward(ctx, gradient):
        codes, scales = ctx.packed
        return gradient @ (codes * scales), None, None


class Adapted(nn.Module):
    def __init__(self, quantised, width=256):
        super().__init__()
        self.register_buffer("codes", torch.randint(-127, 128, (width, width), dtype=torch.int8))
        self.register_buffer("scales", torch.rand(width, 1) / 1024)
        self.base = None if quantised else nn.Linear(width, width).requires_grad_(False)
        self.down, self.up = nn.Linear(width, 4, bias=False), nn.Linear(4, width, bias=False)

    def forward(self, x):
        base = self.base(x) if self.base else Dequantising.apply(x, self.codes, self.scales)
        return (base + self.up(self.down(x))).tanh()


@pytest.mark.parametrize("quantised", [False, True])
def test_base_weights_under_an_adapter_are_not_copied(quantised):
    model, batch = nn.Sequential(*(Adapted(quantised) for _ in range(4))), torch.randn(16, 256)
    floor = settled_peak(model, compiled(mean_of(model), "min"), batch)
    assert floor <= settled_peak(model, mean_of(model), batch)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("spec", [EAGER, {}], ids=["eager", "inductor"])
def test_with_no_budget_a_step_holds_little_more_than_eager_with_the_same_checkpoints(spec):
    layers = ((nn.Linear(16, 16), nn.LayerNorm(16), nn.GELU()) for _ in range(6))
    blocks, batch = nn.ModuleList(nn.Sequential(*each) for each in layers), rows()

    def loss(x):
        for block in blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return x.square().mean()

    ours = settled_peak(blocks, tightfit.compile(loss, spec), batch)
    assert ours <= 1.25 * settled_peak(blocks, loss, batch)


class Recurrent(nn.Module):
    def __init__(self, width, layers):
        super().__init__()
        self.first, self.lstm = nn.Linear(16, width), nn.LSTM(width, width, layers)

    def forward(self, x):
        return self.lstm(self.first(x))[0]


@pytest.mark.parametrize(
    ("make", "batch"),
    [
        (lambda: nn.Embedding(100_000, 32, sparse=True), torch.arange(512)),
        (lambda: Recurrent(32, 1), torch.ones(16, 64, 16)),
        (lambda: Recurrent(64, 2), torch.ones(50, 8, 16)),
        (lambda: Recurrent(256, 1), torch.ones(4, 4, 16)),
    ],
    ids=["sparse", "lstm", "deep lstm", "wide lstm"],
)
def test_a_prediction_is_at_least_the_measured_peak_and_at_most_half_again(make, batch):
    loss = compiled(mean_of(model := make()), "min")
    measured = settled_peak(model, loss, batch)
    assert measured <= tightfit.report(loss).predicted_peak <= 1.5 * measured


@pytest.mark.parametrize(
    ("hook", "copies"),
    [(torch.Tensor.neg_, 0), (torch.neg, 1), (lambda g: g.sin() + g.cos(), 3)],
    ids=["in place", "one copy", "three"],
)
def test_a_gradient_hook_is_measured_and_counted(hook, copies):
    model, batch = nn.Linear(512, 512), torch.ones(8, 512)
    loss = compiled(mean_of(model), "min")
    bare = settled_peak(model, loss, batch)
    with model.weight.register_hook(hook):
        measured = settled_peak(model, loss, batch)
        assert measured <= tightfit.report(loss).budget <= 1.05 * measured
        assert round((measured - bare) / model.weight.nbytes) == copies
        if copies:
            with pytest.raises(tightfit.BudgetError):
                compiled(mean_of(model), bare + model.weight.nbytes // 2)(batch)
    assert settled_peak(model, loss, batch) <= tightfit.report(loss).budget < 1.05 * bare


class Spiky(torch.autograd.Function):
    """One of its sides has a temporary that no saved tensor hints at."""

    @staticmethod
    def forward(ctx, x, side):
        ctx.side = side
        return x.repeat(10 if side == "forward" else 1, 1)[: len(x)].clone()

    @staticmethod
    def backward(ctx, g):
        return g.repeat(10 if ctx.side == "backward" else 1, 1)[: len(g)].clone(), None


@pytest.mark.parametrize("side", ["forward", "backward"])
@pytest.mark.parametrize("room", [11, 18])
@pytest.mark.slow_after(2)
def test_uncompiled_code_that_takes_more_than_estimated_is_planned_for_or_refused(side, room):
    model, batch = Stack(4), rows()
    spike = torch.compiler.disable(lambda h: Spiky.apply(h, side))
    budget = room * batch.nbytes
    loss = compiled(lambda x: spike(model.stages[0](x)).mean(), budget)
    step = training(model, loss, batch)
    if room == 11:
        with pytest.raises(tightfit.BudgetError):
            [step() for _ in range(3)]
        return
    peaks = [peak(step) for _ in range(4)]
    assert max(peaks) <= budget
    assert peaks[-1] <= tightfit.report(loss).predicted_peak <= budget


@pytest.mark.parametrize("count", [32, 96])
def test_a_floor_given_back_holds_from_the_first_step_across_a_graph_break(count):
    pairs, batch = [nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(2)], rows(count)
    model = nn.ModuleList(pairs)

    def function(x):
        h = model[0](x)
        torch._dynamo.graph_break()
        return model[1](h).square().mean()

    lowest = compiled(function, "min")
    settled_peak(model, lowest, batch)
    floor = tightfit.report(lowest).budget
    step = training(model, compiled(function, floor), batch)
    assert max(peak(step) for _ in range(3)) <= floor
