"""FSDP2, with every block compiled through one backend and so under one budget.

torchrun --standalone --nproc-per-node 2 examples/train_fsdp.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import tightfit

SPEC = {"compile": {"compiler": "eager"}}  # Leave this out to use Inductor.


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, h):
        return h + self.down(nn.functional.gelu(self.up(h)))


dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
torch.manual_seed(0)
model = nn.Sequential(*(Block(128) for _ in range(6)))
torch.manual_seed(dist.get_rank())
batch = torch.randn(1024, 128)

backend = tightfit.backend(SPEC, budget="20MiB")
for block in model:
    block.compile(backend=backend)
    fully_shard(block, mesh=mesh)
fully_shard(model, mesh=mesh)

optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(4):
    loss = model(batch).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"loss {loss.item():.6g}")

report = tightfit.report(backend)
if dist.get_rank() == 0:
    print(f"planned {report.predicted_peak} of {report.budget} bytes")
    print(f"FSDP holds about {report.engine_bytes} more")
dist.destroy_process_group()
