"""Random programs of row-wise ops: each tiled variant has eager's values and gradients.

`python test_generated_rows.py FIRST LAST` tries other seeds.
"""

import random
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import aot_function, nop
from splitting import as_traced
from torch._inductor.decomposition import select_decomp_table

from tightfit_graph import emit, extract, tiled
from tightfit_graph._rewrites.regions import by_columns

WIDTH, WIDE = 64, 256
LAST = {"dim": -1, "keepdim": True}

# Each takes the rows, a second value of their shape, and a maker of weights.
STEPS = [
    lambda h, other, new: h - h.mean(**LAST),
    lambda h, other, new: h * (h.square().mean(**LAST) + 1).rsqrt(),
    lambda h, other, new: h - h.amax(**LAST).detach(),
    lambda h, other, new: h - h.logsumexp(-1).unsqueeze(-1),
    lambda h, other, new: h + other.sum(-1)[..., None] / 16,
    lambda h, other, new: h * other.tanh().mean(**LAST).expand_as(h),
    lambda h, other, new: h / (1 + other.var(**LAST)),
    lambda h, other, new: h.softmax(-1) * 8,
    lambda h, other, new: h.log_softmax(-1) / 4,
    lambda h, other, new: F.normalize(h, dim=-1),
    lambda h, other, new: F.layer_norm(h, h.shape[-1:], new(h.shape[-1]), new(h.shape[-1])),
    lambda h, other, new: F.silu(h) * other,
    lambda h, other, new: F.gelu(h) + other,
    lambda h, other, new: torch.where(other > 0, h, 0.1 * h),
    lambda h, other, new: h.masked_fill(other.amax(**LAST) > 1.7, 0.5),
    lambda h, other, new: h.clamp(-1, 1) + torch.ones_like(h),
    lambda h, other, new: h * (1 + new(h.shape[-1])),
    lambda h, other, new: h + new(1),
    lambda h, other, new: h + new(()) * other,
    lambda h, other, new: h + new(*h.shape[1:]),
    lambda h, other, new: h + new(h.shape[0], 1, h.shape[-1]),
    lambda h, other, new: h * (1 + new(h.shape[1], 1)),
    lambda h, other, new: h - h.mean((0, 1)),
    lambda h, other, new: h + h.mean(1, keepdim=True),
    lambda h, other, new: h / (1 + h.square().mean()),
    lambda h, other, new: h + h.gather(-1, other.argmax(**LAST)),
    lambda h, other, new: torch.cat(h.chunk(2, -1)[::-1], -1),
    lambda h, other, new: torch.cat([h[..., 3:], -other[..., :3]], -1),
    lambda h, other, new: F.pad(h[:, 1:].tanh(), (0, 0, 0, 1)),
    lambda h, other, new: h.unflatten(-1, (4, -1)).softmax(-1).flatten(-2),
    lambda h, other, new: h.flatten(0, 1).sin().view_as(h),
    lambda h, other, new: h.transpose(0, 1).cos().transpose(0, 1),
    lambda h, other, new: h.mT.tanh().mT,
    lambda h, other, new: h.roll(1, 1),
    lambda h, other, new: h * F.linear(other, new(1, h.shape[-1])).sigmoid(),
    lambda h, other, new: h + (other @ new(h.shape[-1], 4)) @ new(4, h.shape[-1]),
]

ENDS = [
    lambda h, labels: h.square().mean(),
    lambda h, labels: F.cross_entropy(h.flatten(0, 1), labels.flatten()),
    lambda h, labels: F.cross_entropy(h[:, :-1].flatten(0, 1), labels[:, 1:].flatten()),
    lambda h, labels: F.cross_entropy(h.mT, labels, label_smoothing=0.1, reduction="sum"),
    lambda h, labels: h.log_softmax(-1).gather(-1, labels[..., None]).sum(1).sin().sum(),
    lambda h, labels: h.logsumexp(-1).square(),
]


def program(seed, h, labels, new):
    rng = random.Random(seed)

    def linear(h, width):
        weight = new(width, h.shape[-1])
        bias = new(width) if rng.random() < 0.5 else None
        return F.linear(h, weight.detach() if rng.random() < 0.2 else weight, bias)

    def steps(h, other, most):
        seen = [h, other]
        for _ in range(rng.randint(0, most)):
            seen.append(h := rng.choice(STEPS)(h, rng.choice(seen), new))
        return h

    for _ in range(rng.randint(1, 2)):
        normed = steps(h, h, 5)
        if rng.random() < 0.5:
            h = h + linear(steps(linear(normed, WIDE), linear(normed, WIDE), 3), WIDTH)
        else:
            h = linear(normed, WIDTH).roll(1, 1) + linear(normed, WIDTH)
    if rng.random() < 0.7:
        h = linear(steps(h, h, 2), WIDE)
    return rng.choice(ENDS)(steps(h, h, 1), labels)


@mock.patch("tightfit_graph._rewrites.variants.has_short_weight", bool)
@mock.patch.multiple(by_columns, _is_large=lambda *_: True, LEAST_BYTES=100 * 2**13)
def check(seed):
    """Gives the number of variants. A head goes by uneven tiles of columns too, in any dtype."""
    torch.manual_seed(seed)
    rows = random.Random(-seed).choice([(1, 1024), (2, 509), (3, 347)])
    leaves = [torch.randn(*rows, WIDTH, dtype=torch.float64, requires_grad=True)]
    labels = torch.randint(WIDTH, rows)

    def new(*sides):
        leaves.append(torch.randn(*sides, dtype=torch.float64).div(8).requires_grad_())
        return leaves[-1]

    def with_gradients(value):
        scaled = (3 * value).sin().sum()
        return value, torch.autograd.grad(scaled, leaves, materialize_grads=True)

    def function(labels, h, *weights):
        weights = iter(weights)
        return program(seed, h, labels, lambda *_: next(weights))

    def partition(joint, _, *, num_fwd_outputs, **__):
        outputs = {"num_fwd_outputs": num_fwd_outputs}
        extract(joint, **outputs)
        variants[:] = tiled(joint, **outputs)
        joint = variants[index] if variants else joint
        problem = extract(joint, **outputs)
        return emit(joint, problem, as_traced(problem), **outputs)

    tracing = {"decompositions": select_decomp_table() if seed % 2 else None}
    want, index, variants = with_gradients(program(seed, leaves[0], labels, new)), 0, []
    while index == 0 or index < len(variants):
        got = aot_function(function, nop, partition_fn=partition, **tracing)(labels, *leaves)
        torch.testing.assert_close(with_gradients(got), want)
        index += 1
    return len(variants)


@pytest.mark.parametrize("first", [0, 4])
def test_each_variant_has_eagers_gradients(first):
    assert sum(map(check, range(first, first + 4))) >= 4


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[1:])):
        try:
            check(seed)
        except Exception as error:
            print(f"Seed {seed} fails: {error!r:.300}", flush=True)
