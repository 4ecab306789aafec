"""DeepSpeed ZeRO-3, compiled through tightfit. It needs `pip install deepspeed`.

DS_ACCELERATOR=cpu torchrun --standalone --nproc-per-node 2 examples/train_zero3.py
"""

import deepspeed
import torch
import torch.distributed as dist
from torch import nn

import tightfit

SPEC = {"compile": {"compiler": "eager"}}  # Leave this out to use Inductor.
CONFIG = {
    "train_micro_batch_size_per_gpu": 1024,
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {
        "stage": 3,
        "stage3_param_persistence_threshold": 0,
        "reduce_bucket_size": 500_000,
    },
}


class Block(nn.Module):
    """It has no submodules, whose hooks would break its graph."""

    def __init__(self, width):
        super().__init__()
        self.up = nn.Parameter(torch.randn(width, 4 * width) / width**0.5)
        self.down = nn.Parameter(torch.randn(4 * width, width) / width)

    def forward(self, h):
        return h + nn.functional.gelu(h @ self.up) @ self.down


deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Use gloo, and build nothing.
dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = nn.Sequential(*(Block(128) for _ in range(6)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
batch = torch.randn(1024, 128)

engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)
backend = tightfit.backend(SPEC, budget="20MiB")
engine.compile(backend=backend)

for _ in range(4):
    loss = engine(batch).square().mean()
    engine.backward(loss)
    engine.step()
    if dist.get_rank() == 0:
        print(f"loss {loss.item():.6g}")

report = tightfit.report(backend)
if dist.get_rank() == 0:
    print(f"planned {report.predicted_peak} of {report.budget} bytes")
    print(f"ZeRO-3 had {report.engine_bytes} bytes gathered at once")
dist.destroy_process_group()
