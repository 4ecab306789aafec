"""DeepSpeed on CPU. Each function runs on both ranks at once."""

import copy
import os
import warnings
from unittest import mock

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import torch
from deepspeed.compile import partitioner as deepcompile
from deepspeed.compile.graph_param import DSGraphParamManager
from deepspeed.utils import safe_get_full_fp32_param
from sharding import MIB, batches, spec
from torch import nn
from torch._dynamo.backends.common import AotAutograd

import tightfit
import tightfit_regional
from tightfit_measure import heap_peak

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Gloo needs no building.

CONFIG = {
    "train_micro_batch_size_per_gpu": 1,
    "gradient_clipping": 0.0,
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {
        "stage": 3,
        "stage3_param_persistence_threshold": 0,
        "stage3_max_reuse_distance": 0,
        "stage3_prefetch_bucket_size": 0,
        "reduce_bucket_size": 100_000,
    },
}


class Block(nn.Module):
    """ZeRO-3 gathers module by module, so a graph sees the parameters of one module."""

    def __init__(self, width):
        super().__init__()
        self.up = nn.Parameter(torch.randn(2 * width, width) / width**0.5)
        self.down = nn.Parameter(torch.randn(width, 2 * width) / width**0.5)

    def forward(self, h):
        return h + (h.double() @ self.up.double().t()).float().tanh() @ self.down.t()


class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first = nn.Linear(width, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(4)))

    def forward(self, h):
        return self.blocks(self.first(h)).square().mean()


def _zero3(rank, settings):
    whole, inputs = Model(127), batches(127, 2048, 1536)
    model = copy.deepcopy(whole)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)
    backend = tightfit.backend(settings)
    engine.compile(backend=backend)
    reference = torch.optim.SGD(whole.parameters(), 0.01)
    for _ in range(4):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*regather")
            engine.backward(engine(inputs[rank]))
        engine.step()
        (sum(map(whole, inputs)) / 2).backward()
        reference.step()
        reference.zero_grad()
    trained = [safe_get_full_fp32_param(each) for each in model.parameters()]
    torch.testing.assert_close(trained, [each.detach() for each in whole.parameters()])
    reading = heap_peak(lambda: engine.backward(engine(inputs[rank])))
    engine.destroy()
    report = tightfit.report(backend)
    assert report.engine_bytes >= 4 * 127 * 127 * 4
    return report, reading


def zero3_trains_like_eager_within_the_budget(rank):
    report, reading = _zero3(rank, spec(budget="20MiB", regather="always"))
    assert reading.peak <= 20 * MIB + report.engine_bytes
    assert rank or any(graph.recomputed_flops for graph in report.graphs)


def zero3_works_with_inductor(rank):
    report, reading = _zero3(rank, spec("inductor", budget="24MiB"))
    assert reading.peak <= 24 * MIB + report.engine_bytes


def deepcompiles_partition_wrapper_accepts_the_partitioner(rank):
    """DeepSpeed's own tagging and parameter mapping run. Its CUDA passes are left out."""
    model, batch = Model(8), torch.randn(4, 8)
    model.first.requires_grad_(False)
    saved = []

    def backend(graph, inputs):
        listed = [(i, i, x.shape) for i, x in enumerate(inputs) if isinstance(x, nn.Parameter)]
        ours = tightfit.partitioner(spec(budget="min"), sharded="parameters")
        wrapped = deepcompile.get_wrapped_partitioner(True, listed, ours, 0, set())

        def partition(*args, **kwargs):
            forward, backward = wrapped(*args, **kwargs)
            manager = DSGraphParamManager(forward.graph, inputs, listed)
            saved.extend(forward.graph.output_node().args[0][1:])
            found, _ = manager.get_bwd_mapping(backward.graph)
            assert len(found) >= 7  # No gradient flows through the first block's first weight.
            assert {node.name for node in found} <= {node.name for node in saved}
            return forward, backward

        boxed = tightfit_regional.compiler("eager")
        return AotAutograd(fw_compiler=boxed, partition_fn=partition)(graph, inputs)

    aten = torch.ops.aten
    with mock.patch.object(deepcompile, "get_no_copy_ops", return_value={aten.t.default}):
        loss = torch.compile(model, backend=backend)(batch)
    trained = [each for each in model.parameters() if each.requires_grad]
    torch.testing.assert_close(
        *(torch.autograd.grad(each, trained) for each in (loss, model(batch)))
    )
    weights = [node for node in saved if node.meta["val"].shape in ((16, 8), (8, 16), (8, 8))]
    assert {node.op for node in weights} == {"placeholder"}
