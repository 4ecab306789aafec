"""A model's checkpointing is taken over whichever function it was given."""

from functools import partial

import pytest
import torch
from stack import EAGER, Block
from torch import nn
from torch.utils.checkpoint import checkpoint

import tightfit

FUNCTIONS = {
    "takes_no_keyword": (lambda f, *args: checkpoint(f, *args, use_reentrant=False), {}),
    "is_given_its_keywords": (checkpoint, {"use_reentrant": True}),
    "is_reentrant": (lambda f, *args: checkpoint(f, *args, use_reentrant=True), {}),
    "has_its_keywords": (partial(checkpoint, use_reentrant=True), {}),
}


class Model(nn.Module):
    """As transformers builds one for adapters. Its second block cannot be compiled."""

    def __init__(self, function, keywords):
        super().__init__()
        self.table, self.blocks = nn.Embedding(8, 16), nn.ModuleList(Block(16) for _ in range(2))
        self.table.requires_grad_(False).register_forward_hook(make_inputs_require_grads)
        self.blocks[0].requires_grad_(False)
        self.blocks[1].forward = torch.compiler.disable(self.blocks[1].forward)
        self.gradient_checkpointing, self._gradient_checkpointing_func = True, function
        self.keywords = keywords

    def forward(self, ids):
        h = self._gradient_checkpointing_func(self.blocks[0], self.table(ids), **self.keywords)
        return self._gradient_checkpointing_func(self.blocks[1], h, **self.keywords).square().mean()


def make_inputs_require_grads(module, inputs, output):
    output.requires_grad_(True)


@pytest.mark.filterwarnings("ignore:Code that Dynamo did not compile")
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.slow_after(3)
def test_compiled_and_uncompiled_blocks_get_their_gradients(fresh, name):
    def program(is_applied):
        torch.manual_seed(0)
        model = Model(*FUNCTIONS[name])
        if is_applied:
            tightfit.apply(model, EAGER, budget="1MiB")
        model(torch.arange(8)).backward()
        return [each.grad for each in model.blocks[1].parameters()]

    torch.testing.assert_close(program(True), program(False))
