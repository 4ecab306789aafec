"""A small residual network, and the means to measure its step."""

import torch
from torch import nn

import tightfit
from tightfit_measure import read

EAGER = {"compile": {"compiler": "eager"}}
UNTILED = EAGER | {"remat": {"tile": False}}
UNCHAINED = EAGER | {"remat": {"blocks": "never"}}


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, h):
        return h + self.down(self.up(h).tanh())


class Stack(nn.Module):
    def __init__(self, depth=6, breaks=(), width=16):
        super().__init__()
        self.stages = nn.ModuleList(
            nn.Sequential(*(Block(width) for _ in range(stop - start)))
            for start, stop in zip((0, *breaks), (*breaks, depth), strict=True)
        )

    def forward(self, h):
        h = self.stages[0](h)
        if len(self.stages) == 3:
            torch._dynamo.graph_break()
            h = self.stages[1](h)
            torch._dynamo.graph_break()
            h = self.stages[2](h)
        return h.mean()


def rows(count=2048):
    return torch.randn(count, 16)


def training(model, loss, batch):
    def step():
        loss(batch).backward()
        model.zero_grad()

    return step


def plain(model, batch):
    return read(training(model, model, batch))


def gradients(model, loss, batch):
    return torch.autograd.grad(loss(batch), list(model.parameters()))


def compiled(model, budget, **options):
    return tightfit.compile(model, EAGER, budget=budget, **options)


def unchained(model, budget, **options):
    return tightfit.compile(model, UNCHAINED, budget=budget, **options)


def around(inner):
    return lambda x: inner(x) * 1
