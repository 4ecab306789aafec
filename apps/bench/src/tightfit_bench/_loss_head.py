"""The `loss-head` command: a split head beside the peers, on a model with a large vocabulary."""

from collections.abc import Iterator
from typing import Annotated

import torch
import typer

import tightfit
from tightfit_measure import Workload, load_workload, peer_step, read, time_pairs

from ._options import Compiler, Device, Pairs
from ._recipes import Step, warmed
from ._table import MIB, Record, publish
from ._torch import auto_chunking, fresh_dynamo

_BUDGETS = ["250MiB", "min"]


def loss_head(
    workload: Annotated[str, typer.Option(help="A name or file.py:function.")] = "wide_vocab",
    budget: Annotated[list[str], typer.Option(help="Repeatable.")] = _BUDGETS,
    compiler: Compiler = Compiler.inductor,
    device: Device = "cpu",
    pairs: Pairs = 7,
) -> None:
    """Run a split loss head beside block checkpointing, torch.compile and its auto-chunker."""
    with fresh_dynamo():
        publish(_rows(load_workload(workload, device), compiler.value, budget, pairs))


def _rows(workload: Workload, compiler: str, budgets: list[str], pairs: int) -> Iterator[Record]:
    blocks, device = peer_step(workload, "blocks", compiler), workload.device

    def row(name: str, step: Step) -> Record:
        reading = read(step, device)
        ratio = 1 if step is blocks else time_pairs(step, blocks, device, pairs=pairs).ratio
        return {
            "step": name,
            "peak, MiB": f"{reading.peak / MIB:.1f}",
            "GFLOP": f"{reading.flops / 1e9:.1f}",
            "time / blocks": f"{ratio:.2f}",
        }

    yield row("block checkpointing", blocks)
    yield row("torch.compile", peer_step(workload, 1.0, compiler))
    if compiler == "inductor" and (options := auto_chunking()):
        chunked = torch.compile(workload.loss_function(), options=options)
        yield row("with its auto-chunker", warmed(workload.step(chunked)))
    spec = {"compile": {"compiler": compiler}}
    for budget in budgets:
        loss = tightfit.compile(workload.loss_function(), spec, budget=budget)
        yield row(f"tightfit, {budget}", warmed(workload.step(loss)))
