"""A head that is split by columns, on the last of four ranks in torch's fake process group.

There a gather repeats this rank's own shard. `parallel_checks.py` has real ranks.
"""

import pytest
import torch
import torch.distributed as dist
from stack import EAGER
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.testing._internal.distributed.fake_pg import FakeStore

import tightfit
from tightfit_measure import peak

VOCABULARY = 4097


@pytest.fixture
def model(fresh):
    dist.init_process_group("fake", store=FakeStore(), rank=3, world_size=4)
    head, style = nn.Linear(32, VOCABULARY), ColwiseParallel(output_layouts=Replicate())
    yield parallelize_module(head, init_device_mesh("cpu", (4,)), style, src_data_rank=None)
    dist.destroy_process_group()


def loss(model, x):
    logits = model(x).flatten(0, -2)
    return nn.functional.cross_entropy(logits, torch.arange(len(logits)) * 7 % VOCABULARY)


def trained(step, model, x):
    (value := step(model, x)).backward()
    found = [value, x.grad, *(each.grad.to_local() for each in model.parameters())]
    x.grad = model.weight.grad = model.bias.grad = None
    return found


def test_a_short_shard_runs_in_tiles_even_with_no_budget(model):
    step, x = tightfit.compile(loss, EAGER), torch.randn(301, 32, requires_grad=True)
    torch.testing.assert_close(trained(step, model, x), trained(loss, model, x))
    held = peak(lambda: trained(step, model, x))
    assert held <= tightfit.report(step).predicted_peak < len(x) * VOCABULARY * 4 / 2


@pytest.mark.slow
def test_a_declared_range_may_reach_below_one_tile(model):
    step = tightfit.compile(loss, EAGER, budget="2MiB")
    for rows in 301, 5:
        x = torch.randn(1, rows, 32, requires_grad=True)
        torch._dynamo.mark_dynamic(x, 1, min=4, max=400)
        torch.testing.assert_close(trained(step, model, x), trained(loss, model, x))


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_a_symbolic_batch_runs_in_tiles(model, compiler):
    step = tightfit.compile(loss, {"compile": {"compiler": compiler}}, budget="2MiB")
    for sides in (3, 100), (5, 70):
        x = torch.randn(*sides, 32, requires_grad=True)
        torch._dynamo.maybe_mark_dynamic(x, [0, 1])
        torch.testing.assert_close(trained(step, model, x), trained(loss, model, x))
