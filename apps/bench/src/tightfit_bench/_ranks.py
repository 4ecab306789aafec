"""The `ranks` command: two gloo ranks whose weights are sharded, and gathered inside the graph."""

import datetime
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import torch.distributed as dist
import typer
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.multiprocessing.spawn import start_processes
from torch.utils.checkpoint import checkpoint

import tightfit
from tightfit_measure import Workload, heap_peak, stock_backend, time_pairs

from ._options import Compiler, Pairs
from ._recipes import warmed
from ._table import MIB, Row, table
from ._torch import fresh_dynamo

_WIDTHS = [512, 511]

Loss = Callable[[torch.Tensor], torch.Tensor]


def ranks(
    width: Annotated[list[int], typer.Option(min=2, help="Repeatable.")] = _WIDTHS,
    layers: Annotated[int, typer.Option(min=1)] = 6,
    rows: Annotated[int, typer.Option(min=1, help="Of each rank's batch.")] = 8,
    compiler: Compiler = Compiler.eager,
    pairs: Pairs = 31,
) -> None:
    """Train sharded square layers on two CPU ranks, beside stock torch.compile."""
    if sys.platform != "linux":
        raise typer.BadParameter(f"The meter for gloo needs Linux, and this is {sys.platform}.")
    with tempfile.TemporaryDirectory() as folder:
        given = Path(folder), width, layers, rows, compiler.value, pairs
        start_processes(_work, given, nprocs=2)
        typer.echo(Path(folder, "0.md").read_text())


class _Chain(nn.Module):
    def __init__(self, mesh: DeviceMesh, width: int, layers: int) -> None:
        super().__init__()
        weights = (torch.randn(width, width) / width**0.5 for _ in range(layers))
        self.shards = nn.ParameterList(distribute_tensor(w, mesh, [Shard(0)]) for w in weights)

    def loss_function(self, tagged: bool = False) -> Loss:
        """Returns the loss. If `tagged`, each gather is in a checkpoint, and so is recomputed."""
        gather: Callable[[DTensor], torch.Tensor] = _gather
        if tagged:
            gather = partial(checkpoint, _gather, use_reentrant=False)

        def loss(h: torch.Tensor) -> torch.Tensor:
            for shard in self.shards:
                h = nn.functional.linear(h, gather(shard)).tanh()
            return h.mean()

        return loss


def _gather(shard: DTensor) -> torch.Tensor:
    return shard.redistribute(placements=[Replicate()]).to_local(grad_placements=[Partial()])


def _work(
    rank: int, folder: Path, widths: list[int], layers: int, rows: int, compiler: str, pairs: int
) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store, limit = (folder / "store").as_uri(), datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", store, limit, world_size=2, rank=rank)
    mesh = init_device_mesh("cpu", (2,))
    found: list[Row] = []
    for width in widths:
        model, batch = _Chain(mesh, width, layers), torch.randn(rows, width)
        with fresh_dynamo():
            found += _rows(model, batch, compiler, pairs)
    (folder / f"{rank}.md").write_text(table(found))
    dist.destroy_process_group()


def _rows(model: _Chain, batch: torch.Tensor, compiler: str, pairs: int) -> Iterator[Row]:
    workload = Workload("chain", model, (batch,))

    def row(name: str, loss: Loss) -> Row:
        step = warmed(workload.step(loss))
        reading, held = heap_peak(step), heap_peak(lambda: loss(batch)).held
        return {
            "width": batch.size(1),
            "step": name,
            "peak, MiB": f"{reading.between_ops / MIB:.1f}",
            "with gloo's": f"{reading.peak / MIB:.1f}",
            "held after forward": f"{held / MIB:.1f}",
            "time / stock": f"{time_pairs(step, workload.step(stock), pairs=pairs).ratio:.2f}",
        }

    def theirs(ratio: float = 1, tagged: bool = False) -> Loss:
        return torch.compile(model.loss_function(tagged), backend=stock_backend(compiler, ratio))

    stock = theirs()
    yield row("torch.compile", stock)
    yield row("at ratio 0", theirs(0))
    yield row("with tagged gathers", theirs(tagged=True))
    for name, remat in ("regather: always", {"regather": "always"}), ("min", {"budget": "min"}):
        spec = {"remat": remat, "compile": {"compiler": compiler}}
        yield row(f"tightfit, {name}", tightfit.compile(model.loss_function(), spec))
