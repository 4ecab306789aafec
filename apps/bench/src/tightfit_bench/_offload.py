"""The `offload` command: tightfit's offload beside transformers' offloaded checkpointing."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any
from unittest import mock

import typer

import tightfit
from tightfit_graph._offload.ops import Parked
from tightfit_measure import read, time_pairs

from ._options import Compiler, Device, Out, Pairs
from ._recipes import SHAPES, Job, Shape, Step, warmed
from ._table import MIB, Record, Row, cell, publish
from ._torch import fresh_dynamo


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
    """Run the `long` job with values on the host, and measure how much of the copying is hidden.

    The step is planned as a whole graph, whose report gives the copies' time.
    """
    shape = replace(SHAPES["long"], layers=layers, width=width, length=length)
    publish(_records(shape, compiler.value, max_recompute, device, pairs), _row, out)


def _records(
    shape: Shape, compiler: str, max_recompute: float, device: str, pairs: int
) -> Iterator[Record]:
    peer = Job(shape, device).checkpointed(offload=True)

    def measure(name: str, run: Step, job: Job | None = None) -> Record:
        warmed(run)
        reading, graphs = read(run, device), tightfit.report(job.step).graphs if job else ()
        row = {"recipe": name, "peak": reading.peak, "flops": reading.flops}
        row["ratio"] = time_pairs(run, peer, device, pairs=pairs).ratio if job else 1
        for parked in (graph.offload for graph in graphs if graph.offload):
            timing = time_pairs(run, _blocking(run), device, pairs=pairs)
            row["parked"] = parked.parked_bytes
            row["hidden"] = (timing.theirs - timing.ours) / parked.copying_seconds
            row["modelled"] = 1 - parked.waiting_seconds / parked.copying_seconds
        return row

    yield (theirs := measure("checkpointed, offload=True", peer))
    peak = theirs["peak"]
    cases = ("min", "min", "never"), ("min", "min", "auto"), ("the peer's peak", peak, "auto")
    for name, budget, mode in cases:
        with fresh_dynamo():
            job = Job(shape, device)
            run = job.fitted(
                compiler, budget, offload=mode, max_recompute=max_recompute, blocks="never"
            )
            yield measure(f"tightfit at {name}, offload: {mode}", run, job)


def _blocking(run: Step) -> Step:
    """Returns `run` patched to wait for each copy as soon as it starts, so that none overlaps."""
    start = Parked.start

    def waiting(parked: Any, *given: Any, **named: Any) -> None:
        start(parked, *given, **named)
        parked.wait()

    return mock.patch.object(Parked, "start", waiting)(run)


def _row(record: Record) -> Row:
    return {
        "recipe": record["recipe"],
        "peak, MiB": cell(record["peak"], unit=MIB),
        "parked, MiB": cell(record.get("parked"), unit=MIB),
        "GFLOP": cell(record["flops"], unit=1e9),
        "time / peer": cell(record["ratio"], ".2f"),
        "hidden": cell(record.get("hidden"), ".0%"),
        "by the model": cell(record.get("modelled"), ".0%"),
    }
