"""DDP and FSDP2, which work outside the graph. Each function runs on both ranks at once."""

import copy
import os
import sys
import warnings
from unittest import mock

import torch
from sharding import (
    MIB,
    NOISE,
    Chain,
    assert_gradients,
    batches,
    held_after_forward,
    measured,
    mesh,
    spec,
)
from stack import Block
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import tightfit
import tightfit_remat as remat


def _ddp(rank, compile_model, compiler="eager"):
    whole, inputs = Chain(256, 12), batches(256, 1024, 768)
    model = DistributedDataParallel(copy.deepcopy(whole), bucket_cap_mb=1)
    step, owner = compile_model(model, spec(compiler, budget="12MiB"))
    for _ in range(3):
        step(inputs[rank]).backward()
        assert_gradients(model, whole, inputs, scale=0.5)
    report = tightfit.report(owner)
    reading = measured(model, step, inputs[rank])
    assert len(report.graphs) > 2
    assert report.engine_bytes == 3 * MIB
    assert reading.peak <= 12 * MIB + NOISE


def ddp_buckets_share_one_budget(rank):
    _ddp(rank, lambda model, settings: [tightfit.compile(model, settings)] * 2)


def ddp_works_with_a_bare_inductor_backend(rank):
    def compile_model(model, settings):
        backend = tightfit.backend(settings)
        return torch.compile(model, backend=backend), backend

    _ddp(rank, compile_model, "inductor")


def ddp_parks_values_in_each_bucket(rank):
    whole, inputs = Chain(256, 12), batches(256, 1024, 768)
    model = DistributedDataParallel(copy.deepcopy(whole), bucket_cap_mb=1)
    step = tightfit.compile(model, spec(budget="9MiB", offload="auto", max_recompute=1, tile=False))
    for _ in range(3):
        step(inputs[rank]).backward()
        assert_gradients(model, whole, inputs, scale=0.5)
    assert measured(model, step, inputs[rank]).peak <= 9 * MIB + NOISE
    assert any(graph.offload for graph in tightfit.report(step).graphs)


def ranks_that_need_one_plan_search_once(rank):
    model, (x,) = Chain(64, 6), batches(64, 512)
    folder = {"TORCHINDUCTOR_CACHE_DIR": os.path.join(sys.argv[1], "plans")}
    with (
        mock.patch.dict(os.environ, folder),
        mock.patch.object(remat, "plan", wraps=remat.plan) as plan,
    ):
        tightfit.compile(model, spec(budget="min"))(x).backward()
    torch.distributed.all_reduce(searches := torch.tensor(plan.call_count))
    assert searches == 1


def ddp_accumulates_in_segments(rank):
    whole, inputs = Chain(256, 6), batches(256, 8, 6)
    model = DistributedDataParallel(copy.deepcopy(whole))
    step = tightfit.compile(model, spec(budget="min"))
    for _ in range(2):
        with model.no_sync():
            step(inputs[rank]).backward()
        step(inputs[rank]).backward()
        assert_gradients(model, whole, inputs, scale=1)


class Blocks(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.blocks = nn.Sequential(*(Block(width) for _ in range(4)))

    def forward(self, h):
        return self.blocks(h).mean()


def fully_sharded(whole, backend):
    model = copy.deepcopy(whole)
    for block in model.blocks:
        block.compile(backend=backend)
        fully_shard(block, mesh=mesh())
    return fully_shard(model, mesh=mesh())


def _fsdp(rank, compiler):
    whole, inputs = Blocks(127), batches(127, 2048, 1536)
    backend = tightfit.backend(spec(compiler, budget="13MiB"))
    model = fully_sharded(whole, backend)
    for _ in range(3):
        model(inputs[rank]).backward()
        assert_gradients(model, whole, inputs, scale=0.5)
    report = tightfit.report(backend)
    reading = measured(model, model, inputs[rank])
    assert report.predicted_peak <= 13 * MIB
    assert 0 < report.engine_bytes < 2 * MIB
    assert reading.peak <= report.predicted_peak + report.engine_bytes


def fsdp_blocks_share_one_budget(rank):
    _fsdp(rank, "eager")


def fsdp_accumulates_and_updates_in_backward(rank):
    whole, inputs = Blocks(64), batches(64, 8, 6)
    model = fully_sharded(whole, tightfit.backend(spec(budget="min")))
    for _ in range(2):
        model(inputs[rank]).backward()
    assert_gradients(model, whole, inputs, scale=1)
    model.zero_grad()
    whole.zero_grad()
    with tightfit.step_in_backward(torch.optim.SGD(model.parameters(), 0.1)):
        model(inputs[rank]).backward()
    (sum(map(whole, inputs)) / 2).backward()
    torch.optim.SGD(whole.parameters(), 0.1).step()
    for shard, wanted in zip(model.parameters(), whole.parameters(), strict=True):
        torch.testing.assert_close(shard.full_tensor(), wanted)


def fsdp_works_with_inductor(rank):
    _fsdp(rank, "inductor")


def fsdp_keeps_no_cast_of_a_weight(rank):
    whole, inputs, held = Blocks(256), batches(256, 4, 4), {}

    def in_half(model):
        return torch.autocast("cpu", torch.bfloat16, cache_enabled=False)(lambda x: model(x))

    for mode in "always", "never":
        torch.compiler.reset()
        model = fully_sharded(whole, tightfit.backend(spec(regather=mode, policy="save_all")))
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*regather")
            in_half(model)(inputs[rank]).backward()
        assert_gradients(model, whole, inputs, scale=0.5, atol=0.02, rtol=0.02)
        held[mode] = held_after_forward(in_half(model), inputs[rank])
    one_cast = 256 * 512 * 2
    assert held["always"] < one_cast < 7 * one_cast < held["never"]
