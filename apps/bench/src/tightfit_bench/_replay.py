"""The `replay` command: the graph tree runtime beside the direct one, and on CUDA its peers.

Host time is how long a step keeps the calling thread, divided among its graphs. On CPU that
includes the kernels, so the `launches` workload has many that are too small to matter.
"""

import statistics
import time
from collections.abc import Iterator
from typing import Annotated, Any

import torch
import typer

import tightfit
from tightfit_measure import Workload, load_workload, peak, peer_step, time_pairs

from ._options import Compiler, Device, Out, Pairs, Workloads
from ._recipes import Step
from ._table import MIB, Record, Row, cell, publish
from ._torch import fresh_dynamo

LAUNCHES = "launches"
_WORKLOADS = [LAUNCHES, "llama"]
_SETTLING_STEPS = 4
"""Steps before timing: a warm-up, a recording, and two replays."""


class _Launches(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(32))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            x = layer(x).tanh()
        return x.sum()


def _load(name: str, device: str) -> Workload:
    if name == LAUNCHES:
        return Workload(name, _Launches().to(device), (torch.randn(4, 8, device=device),))
    return load_workload(name, device)


def compare(workload: Workload, compiler: str, budget: str | None, pairs: int) -> Iterator[Record]:
    """Times each runtime in pairs with the direct one, and that against itself as a control."""
    device = workload.device

    def ours(kind: str) -> Any:
        spec = {"compile": {"compiler": compiler}, "runtime": {"kind": kind}}
        return tightfit.compile(workload.loss_function(), spec, budget=budget)

    losses = {"direct": ours("direct"), "graph_tree": ours("graph_tree")}
    if device.type == "cuda":
        losses["reduce-overhead"] = torch.compile(workload.loss_function(), mode="reduce-overhead")
    steps = {name: workload.step(loss) for name, loss in losses.items()}
    if device.type == "cuda":
        steps["block checkpointing"] = peer_step(workload, "blocks", compiler)
    peaks = {name: _settle(step, device) for name, step in steps.items()}

    before = tightfit.report(losses["graph_tree"]).replays
    steps["graph_tree"]()
    replays = tightfit.report(losses["graph_tree"]).replays - before
    for name, step in steps.items():
        timing = time_pairs(step, steps["direct"], device, pairs=pairs)
        host = statistics.median(_host_seconds(step, device) for _ in range(pairs))
        yield {
            "workload": workload.name,
            "runtime": name,
            "peak": peaks[name],
            "seconds": timing.ours,
            "time_vs_direct": timing.ratio,
            "host_seconds_per_graph": host / replays if replays else None,
            "replays_per_step": replays if name == "graph_tree" else None,
        }


def _settle(step: Step, device: torch.device) -> int:
    """Returns the peak from before the first step, which includes whatever the runtime keeps."""

    def steps() -> None:
        for _ in range(_SETTLING_STEPS):
            step()

    return peak(steps, device)


def _host_seconds(step: Step, device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def replay(
    workload: Workloads = _WORKLOADS,
    compiler: Annotated[Compiler, typer.Option(help="tightfit's compiler.")] = Compiler.inductor,
    budget: Annotated[str | None, typer.Option(help="tightfit's budget. Default: none.")] = None,
    device: Device = "cpu",
    pairs: Pairs = 15,
    out: Out = None,
) -> None:
    """Time the graph_tree runtime beside the direct one, and on CUDA beside two peers.

    Exits with 1 if a workload never replayed.
    """
    setting = {"compiler": compiler.value, "budget": budget, "device": device}

    def records() -> Iterator[Record]:
        for loaded in [_load(name, device) for name in dict.fromkeys(workload)]:
            with fresh_dynamo():
                yield from (setting | r for r in compare(loaded, compiler.value, budget, pairs))

    found = publish(records(), _row, out)
    raise typer.Exit(int(any(each["replays_per_step"] == 0 for each in found)))


def _row(record: Record) -> Row:
    return {
        "Workload": record["workload"],
        "Runtime": record["runtime"],
        "Peak MiB": cell(record["peak"], unit=MIB),
        "Step ms": cell(record["seconds"], ".2f", 1e-3),
        "Time / direct": cell(record["time_vs_direct"], ".3f"),
        "Host µs per graph": cell(record["host_seconds_per_graph"], ".0f", 1e-6),
        "Replays per step": cell(record["replays_per_step"], ".0f"),
    }
