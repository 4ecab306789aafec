"""Parameters sharded as DTensors and gathered inside the graph, where the planner sees them.

torchrun --standalone --nproc-per-node 2 examples/train_dtensor.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.nn.utils.parametrize import register_parametrization

import tightfit

SPEC = {"compile": {"compiler": "eager"}}  # Leave this out to use Inductor.


class Gather(nn.Module):
    def forward(self, shard):
        whole = shard.redistribute(placements=[Replicate()])
        return whole.to_local(grad_placements=[Partial("avg")])


dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
torch.manual_seed(dist.get_rank())
layers = [nn.Linear(512, 512, bias=False) for _ in range(8)]
norm = nn.LayerNorm(512, elementwise_affine=False)
model = nn.Sequential(*(nn.Sequential(layer, norm) for layer in layers))
rows = 64 * (1 + 3 * dist.get_rank())  # Each rank plans for its own batch.
batch, target = torch.randn(2, rows, 512)

for layer in layers:
    layer.weight = nn.Parameter(distribute_tensor(layer.weight.detach(), mesh, [Shard(0)]))
    register_parametrization(layer, "weight", Gather(), unsafe=True)
step = tightfit.compile(lambda x, y: (model(x) - y).square().mean(), SPEC, budget="9MiB")

optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(4):
    loss = step(batch, target)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"loss {loss.item():.6g}")

report = tightfit.report(step)
if dist.get_rank() == 0:
    print(f"planned {report.predicted_peak} of {report.budget} bytes")
    print(f"its plan gathers {report.graphs[0].regathered_bytes} bytes again")
dist.destroy_process_group()
