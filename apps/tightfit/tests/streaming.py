"""A model whose weights are worth offloading, and the loops that train it beside a plain copy."""

import copy

import torch
from stack import EAGER
from torch import nn

import tightfit
from tightfit_graph import is_away

WIDTH, WORDS, MIB = 128, 512, 2**20


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, h):
        return h + self.down(self.up(self.norm(h)).tanh())


class Model(nn.Module):
    def __init__(self, block=Block, depth=24, is_tied=True):
        super().__init__()
        self.table, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
        self.blocks = nn.ModuleList(block() for _ in range(depth))
        nn.init.normal_(self.table.weight, std=0.1)
        if is_tied:
            self.head.weight = self.table.weight

    def forward(self, tokens):
        h = self.table(tokens)
        for block in self.blocks:
            h = block(h)
        return nn.functional.cross_entropy(self.head(h).flatten(0, 1), tokens.flatten().roll(1))


def size(model):
    return sum(each.nbytes for each in model.parameters())


def away(model):
    return [each for each in model.parameters() if is_away(each)]


def batch(seed, length=16):
    return torch.randint(WORDS, (2, length), generator=torch.Generator().manual_seed(seed))


def pair(model, share=0.5, spec=EAGER):
    """Returns a plain copy, and the model within a total of a share of its weights' size."""
    plain = copy.deepcopy(model)
    tightfit.apply(model, spec, total=int(share * size(model)), offload="auto")
    return plain, model


def adamw(parameters, **options):
    """A large `eps` keeps rounding in a gradient near zero from deciding a whole step."""
    return torch.optim.AdamW(parameters, lr=1e-2, eps=1e-3, **options)


def train(model, optimizer, device="cpu", steps=range(3), micro_batches=2):
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    for step in steps:
        for part in range(micro_batches):
            model(batch(10 * step + part).to(device)).backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.5) > 0.5
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()


def assert_same_weights(model, plain, **tolerance):
    ours, theirs = model.state_dict(), plain.state_dict()
    torch.testing.assert_close(ours, theirs, check_device=False, **tolerance)


def assert_same_gradients(model, plain):
    ours, theirs = ([each.grad for each in x.parameters()] for x in (model, plain))
    torch.testing.assert_close(ours, theirs, check_device=False)
