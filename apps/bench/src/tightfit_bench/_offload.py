"""The `offload` command: tightfit's offload beside transformers' offloaded checkpointing."""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any
from unittest import mock

import typer

import tightfit
from tightfit_graph._offload.ops import _Parked
from tightfit_measure import read, time_pairs

from ._options import Compiler, Device, Out, Pairs, write_json
from ._recipes import SHAPES, Job, warmed
from ._results import MIB
from ._table import table
from ._torch import fresh_dynamo

_Run = Callable[[], None]
_PEER = "checkpointed, offload=True"
_HEADER = "recipe", "peak, MiB", "parked, MiB", "GFLOP", "time / peer", "hidden", "by the model"


def offload(
    layers: Annotated[int, typer.Option(min=1)] = SHAPES["long"].layers,
    width: Annotated[int, typer.Option(min=32)] = SHAPES["long"].width,
    length: Annotated[int, typer.Option(min=2)] = SHAPES["long"].length,
    max_recompute: Annotated[float, typer.Option(min=1)] = 1.0,
    compiler: Compiler = Compiler.eager,
    device: Device = "cpu",
    pairs: Pairs = 5,
    out: Out = None,
) -> None:
    """Run the `long` job with values on the host, and measure how much of the copying is hidden."""
    shape = replace(SHAPES["long"], layers=layers, width=width, length=length)
    peer, rows = Job(shape, device).checkpointed(offload=True), list[dict[str, Any]]()

    def measure(name: str, run: _Run, job: Job | None = None) -> int:
        warmed(run)
        reading, graphs = read(run, device), tightfit.report(job.step).graphs if job else ()
        row = {"recipe": name, "peak": reading.peak, "flops": reading.flops}
        row["ratio"] = time_pairs(run, peer, device, pairs=pairs).ratio if job else 1
        for parked in (graph.offload for graph in graphs if graph.offload):
            timing = time_pairs(run, _blocking(run), device, pairs=pairs)
            row["parked"] = parked.parked_bytes
            row["hidden"] = (timing.theirs - timing.ours) / parked.copying_seconds
            row["modelled"] = 1 - parked.waiting_seconds / parked.copying_seconds
        rows.append(row)
        typer.echo(row, err=True)
        write_json(out, rows)
        return reading.peak

    peak = measure(_PEER, peer)
    cases = ("min", "min", "never"), ("min", "min", "auto"), ("the peer's peak", peak, "auto")
    for name, budget, mode in cases:
        with fresh_dynamo():
            job = Job(shape, device)
            run = job.fitted(compiler.value, budget, offload=mode, max_recompute=max_recompute)
            measure(f"tightfit at {name}, offload: {mode}", run, job)
    typer.echo(table(_HEADER, map(_cells, rows)))


def _blocking(run: _Run) -> _Run:
    """Returns `run` patched to wait for each copy as soon as it starts, so that none overlaps."""
    start = _Parked.start

    def waiting(parked: Any, *given: Any, **named: Any) -> None:
        start(parked, *given, **named)
        parked.wait()

    return mock.patch.object(_Parked, "start", waiting)(run)


def _cells(row: dict[str, Any]) -> list[str]:
    sizes = (f"{row[key] / MIB:.1f}" if key in row else "" for key in ("peak", "parked"))
    shares = (f"{row[key]:.0%}" if key in row else "" for key in ("hidden", "modelled"))
    return [row["recipe"], *sizes, f"{row['flops'] / 1e9:.1f}", f"{row['ratio']:.2f}", *shares]
