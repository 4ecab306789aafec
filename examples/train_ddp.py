"""DistributedDataParallel under one budget per rank.

torchrun --standalone --nproc-per-node 2 examples/train_ddp.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import tightfit

SPEC = {"compile": {"compiler": "eager"}}  # Leave this out to use Inductor.

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.GELU()) for _ in range(12)))
batch = torch.randn(1024, 256)

model = DistributedDataParallel(model, bucket_cap_mb=1)
step = tightfit.compile(lambda x: model(x).square().mean(), SPEC, budget="22MiB")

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
