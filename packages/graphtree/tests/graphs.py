"""Small boxed callables, and a differentiable block made of two of them."""

import torch

from tightfit_graphtree import wrap


def boxed(function):
    def run(inputs):
        run.calls += 1
        arguments = inputs.copy()
        inputs.clear()
        return function(*arguments)

    run.calls, run.__name__ = 0, function.__name__
    return run


def layer(x, w):
    return [torch.tanh(x @ w) * 2]


def block_forward(inputs):
    x, w = inputs
    inputs.clear()
    h = x @ w
    gate = torch.sigmoid(h)
    return [h * gate, x, w, h, gate]


def block_backward(inputs):
    x, w, h, gate, grad = inputs
    inputs.clear()
    slope = gate * (1 + h * (1 - gate))
    del h, gate
    grad = grad * slope
    del slope
    return [grad @ w.t(), x.t() @ grad]


def eager_block(x, w):
    return torch.nn.functional.silu(x @ w)


def graphed_block(tree):
    """`eager_block`, with saved tensors handed over as AOTAutograd hands them over."""
    forward = wrap(block_forward, tree=tree, role="forward")
    backward = wrap(block_backward, tree=tree, role="backward")

    class Block(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            y, *saved = forward([x, w])
            ctx.save_for_backward(*saved)
            return y

        @staticmethod
        def backward(ctx, grad):
            inputs = [*ctx.saved_tensors, grad.contiguous()]
            ctx.maybe_clear_saved_tensors()
            return tuple(backward(inputs))

    return Block.apply


def weight(device, width=8):
    return torch.nn.Parameter(torch.randn(width, width, device=device) / width**0.5)


def batch(device, rows=4, width=8):
    return torch.randn(rows, width, device=device)


def agree(wrapped, function, make_inputs, calls=5):
    """Calls both on equal inputs, and compares the outputs and what became of the inputs."""
    for seed in range(calls):
        torch.manual_seed(seed)
        ours = make_inputs()
        torch.manual_seed(seed)
        theirs = make_inputs()
        torch.testing.assert_close(wrapped(list(ours)), function(*theirs))
        torch.testing.assert_close(ours, theirs)
