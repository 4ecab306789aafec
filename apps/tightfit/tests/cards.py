"""Models and meters for the CUDA tests. They read sizes only, so the null GPU will do."""

import gc

import torch
from torch import nn

import tightfit

MIB = 2**20
ATEN = {"compile": {"compiler": "eager"}}
TREE = {"runtime": {"kind": "graph_tree"}}


def mlp(width, depth, *extra, device="cuda"):
    blocks = (nn.Sequential(nn.Linear(width, width), nn.Tanh(), *extra) for _ in range(depth))
    return nn.Sequential(*blocks).to(device)


def mean_of(model, *shape):
    like = next(model.parameters())
    x = torch.ones(shape, dtype=like.dtype, device=like.device)
    return lambda: model(x).square().mean()


def start_cublas():
    """Any program pays for cuBLAS's workspaces, on its own thread and on autograd's."""
    mean_of(nn.Linear(64, 64, device="cuda"), 64, 64)().backward()
    layer = nn.Linear(8, 8, device="cuda")
    root = torch.zeros((), device="cuda", requires_grad=True).clone()
    root.register_hook(lambda _: layer(layer.weight) is None or None)
    root.backward()


def peaks(step, model, count, counter="allocated_bytes"):
    """The peak of each of the next steps, above what was held before any of them."""
    gc.collect()
    before, found = torch.cuda.memory_stats()[f"{counter}.all.current"], []
    for _ in range(count):
        torch.cuda.reset_peak_memory_stats()
        step().backward()
        model.zero_grad()
        found.append(torch.cuda.memory_stats()[f"{counter}.all.peak"] - before)
    return found


def assert_holds(model, loss, spec, budget, steps=2):
    step = tightfit.compile(loss, spec, budget=budget)
    found = peaks(step, model, steps)
    assert max(found) <= tightfit.report(step).budget
    return tightfit.report(step), found
