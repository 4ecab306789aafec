"""Runs a compiler under plain AOTAutograd, as someone without the rest of tightfit would."""

import itertools

import torch
from functorch.compile import default_partition
from torch._dynamo.backends.common import aot_autograd
from torch.profiler import ProfilerActivity, profile


def compiled(function, compiler, *, partition=default_partition, prepare=True, **options):
    def split(joint, inputs, **keywords):
        return partition(compiler.prepare(joint) if prepare else joint, inputs, **keywords)

    torch._dynamo.reset()
    backend = aot_autograd(
        fw_compiler=compiler, partition_fn=split, decompositions=compiler.decompositions()
    )
    return torch.compile(function, backend=backend, **{"fullgraph": True, **options})


def step(function, *inputs, parameters=()):
    """The result and the gradients of one seeded step."""
    torch.manual_seed(0)
    result = function(*inputs)
    leaves = [x for x in (*inputs, *parameters) if getattr(x, "requires_grad", False)]
    return [result.detach(), *torch.autograd.grad(result, leaves, torch.ones_like(result))]


def leaf(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).requires_grad_()


def _events(run):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as session:
        run()
    return session.profiler.kineto_results.events()


def aten_calls(run):
    return [e.name().removeprefix("aten::") for e in _events(run) if e.name().startswith("aten::")]


def peak(run):
    changes = sorted(
        (e for e in _events(run) if e.name() == "[memory]"), key=lambda e: e.start_ns()
    )
    return max(itertools.accumulate((e.nbytes() for e in changes), initial=0))
