"""DistributedDataParallel under one budget per rank.

torchrun --standalone --nproc-per-node 2 examples/train_ddp.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import tightfit

SPEC = {"compile": {"compiler": "eager"}}  # Leave this out to use Inductor.


class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(12))

    def forward(self, h):
        for layer in self.layers:
            h = nn.functional.gelu(layer(h))
        return h.square().mean()


dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model, batch = Model(256), torch.randn(1024, 256)

model = DistributedDataParallel(model, bucket_cap_mb=1)
step = tightfit.compile(model, SPEC, budget="18MiB")

optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
for _ in range(4):
    loss = step(batch)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"loss {loss.item():.6g}")

report = tightfit.report(step)
if dist.get_rank() == 0:
    print(f"planned {report.predicted_peak} of {report.budget} bytes")
    print(f"DDP holds {report.engine_bytes} more")
dist.destroy_process_group()
