"""The `loss-head` command: a split head beside the peers, on a model with a large vocabulary."""

from collections.abc import Callable, Iterator
from typing import Annotated

import torch
import typer

import tightfit
from tightfit_measure import Workload, WorkloadError, load_workload, peer_step, read, time_pairs

from ._options import Compiler, Device, Pairs
from ._recipes import warmed
from ._results import MIB
from ._table import table
from ._torch import auto_chunking, fresh_dynamo


def loss_head(
    workload: Annotated[str, typer.Option(help="A name or file.py:function.")] = "wide_vocab",
    budget: Annotated[
        list[str] | None, typer.Option(help="Repeatable. Default: 250MiB and min.")
    ] = None,
    compiler: Compiler = Compiler.inductor,
    device: Device = "cpu",
    pairs: Pairs = 7,
) -> None:
    """Run a split loss head beside block checkpointing, torch.compile and its auto-chunker."""
    try:
        loaded = load_workload(workload, device)
    except WorkloadError as error:
        raise typer.BadParameter(str(error)) from None
    with fresh_dynamo():
        blocks = peer_step(loaded, "blocks", compiler.value)
        rows = [_row("block checkpointing", blocks, None, loaded, pairs)]
        for name, step in _contenders(loaded, compiler.value, budget or ["250MiB", "min"]):
            rows.append(_row(name, step, blocks, loaded, pairs))
            typer.echo(", ".join(rows[-1]), err=True)
    typer.echo(table(["step", "peak, MiB", "GFLOP", "time / blocks"], rows))


def _contenders(
    workload: Workload, compiler: str, budgets: list[str]
) -> Iterator[tuple[str, Callable[[], None]]]:
    yield "torch.compile", peer_step(workload, 1.0, compiler)
    if compiler == "inductor" and (options := auto_chunking()):
        chunked = torch.compile(workload.loss_function(), options=options)
        yield "with its auto-chunker", warmed(workload.step(chunked))
    spec = {"compile": {"compiler": compiler}}
    for budget in budgets:
        loss = tightfit.compile(workload.loss_function(), spec, budget=budget)
        yield f"tightfit, {budget}", warmed(workload.step(loss))


def _row(
    name: str,
    step: Callable[[], None],
    blocks: Callable[[], None] | None,
    workload: Workload,
    pairs: int,
) -> list[str]:
    reading = read(step, workload.device)
    ratio = time_pairs(step, blocks, workload.device, pairs=pairs).ratio if blocks else 1
    return [name, f"{reading.peak / MIB:.1f}", f"{reading.flops / 1e9:.1f}", f"{ratio:.2f}"]
