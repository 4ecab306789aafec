"""Small models in sharded and whole forms, for the checks that run on two ranks."""

import copy
import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.utils import parametrize
from torch.profiler import profile

from tightfit_measure import heap_peak

MIB = 2**20
NOISE = 128 * 1024
"""What Python, autograd and gloo take from the heap for themselves during a step."""


@functools.cache
def mesh():
    return init_device_mesh("cpu", (2,))


class Gathered(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.dtype = dtype

    def forward(self, shard):
        whole = shard.redistribute(placements=[Replicate()])
        return whole.to_local(grad_placements=[Partial()]).to(self.dtype)


class Chain(nn.Module):
    def __init__(self, width, depth=6, bias=False):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width, bias) for _ in range(depth))

    def forward(self, h):
        for layer in self.layers:
            h = layer(h).tanh()
        return h.float().mean()


def gathering_in_graph(whole, dtype=torch.float32, axis=0):
    model = copy.deepcopy(whole)
    for module in list(model.modules()):
        for name, value in list(module.named_parameters(recurse=False)):
            placement = [Shard(min(axis, value.dim() - 1))]
            shard = distribute_tensor(value.detach(), mesh(), placement, src_data_rank=None)
            setattr(module, name, nn.Parameter(shard, value.requires_grad))
            parametrize.register_parametrization(module, name, Gathered(dtype), unsafe=True)
    return model


def spec(compiler="eager", **remat):
    return {"remat": remat, "compile": {"compiler": compiler}}


def batches(width, *rows, dtype=torch.float32):
    """One for each rank. Every rank draws them all, to compute the expected gradients alone."""
    return [torch.randn(count, width, dtype=dtype) for count in rows]


def assert_gradients(model, whole, inputs, scale=1.0, **tolerance):
    """Compares with the sum of unsharded eager gradients over all the ranks' inputs."""
    trained = [each for each in whole.parameters() if each.requires_grad]
    expected = torch.autograd.grad(sum(map(whole, inputs)) * scale, trained)
    grads = [each.grad for each in model.parameters() if each.requires_grad]
    got = [grad.full_tensor() if isinstance(grad, DTensor) else grad for grad in grads]
    model.zero_grad()
    largest = max(grad.abs().max() for grad in expected)
    torch.testing.assert_close(
        [(grad / largest).float() for grad in got],
        [(grad / largest).float() for grad in expected],
        **tolerance or {"atol": 1e-5, "rtol": 1e-4},
    )


def measured(model, step, batch):
    """The lower of two readings, since now and then Python grows a table of its own."""
    readings = []
    for _ in range(2):
        readings.append(heap_peak(lambda: step(batch).backward()))
        model.zero_grad()
    return min(readings, key=lambda reading: reading.between_ops)


def held_after_forward(step, batch):
    return min(heap_peak(lambda: step(batch)).held for _ in range(2))


def collectives_of(run):
    with profile() as recording:
        run()
    names = (event.name.removeprefix("_c10d_functional::") for event in recording.events())
    return [
        n for n in names if n in ("all_gather_into_tensor", "reduce_scatter_tensor", "all_reduce")
    ]


def on_each_rank(value):
    values = [None, None]
    dist.all_gather_object(values, value)
    return values
