"""Writes the real problems that remat's tests replay. Run it when `Problem` has changed."""

import gzip
from pathlib import Path
from unittest import mock

import heads
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._functional_collectives import all_gather_tensor_autograd
from torch.testing._internal.distributed.fake_pg import FakeStore

import tightfit
import tightfit_remat
from tightfit_measure._models import Transformer, UNet

FOLDER = Path(__file__).parents[3] / "packages/remat/tests/data"


class SeenError(Exception):
    pass


def store(name, compiler, function, *batch):
    def plan(problem, *, variants, **_):
        lines = [problem.to_json(), *(variant.problem.to_json() for variant in variants)]
        packed = gzip.compress("\n".join(lines).encode(), mtime=0)
        (FOLDER / f"{name}.jsonl.gz").write_bytes(packed)
        raise SeenError

    spec = {"compile": {"compiler": compiler}, "remat": {"split_loss": name == "split_head"}}
    uncached = torch._inductor.config.patch(force_disable_caches=True)
    with mock.patch.object(tightfit_remat, "plan", plan), uncached:
        try:
            tightfit.compile(function, spec, budget="min", fullgraph=True)(*batch)
        except Exception as error:
            if not isinstance(getattr(error, "inner_exception", None), SeenError):
                raise


def sharded(shards):
    def loss(x):
        for shard in shards:
            x = (x @ all_gather_tensor_autograd(shard, 0, dist.group.WORLD)).tanh()
        return x.sum()

    return loss


if __name__ == "__main__":
    ids = torch.zeros(8, 64, dtype=torch.long)
    store("transformer", "inductor", Transformer(64, 64, 32, 2, depth=2), ids, ids.clone())
    convnet = nn.Sequential(nn.Dropout(0.1), UNet((8, 16), 4).down[0], nn.BatchNorm2d(8))
    convnet.extend([UNet((8, 16), 4).down[1], nn.Dropout(0.1), nn.MaxPool2d(2)])
    store("convnet", "eager", lambda x: convnet(x).mean(), torch.ones(8, 3, 32, 32))
    store("split_head", "eager", heads.build("tied"), *heads.batch(4, 8))
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    shards = nn.ParameterList(torch.ones(64, 128) for _ in range(6))
    store("sharded", "eager", sharded(shards), torch.ones(64, 128))
