"""The `peaks` command: what fixed programs hold on a card, beside what tightfit predicted.

Its figures from one machine can be set against another's, which is how the null GPU is checked.
"""

import enum
import gc
import json
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

import tightfit
from tightfit_measure import FAMILIES, WORKLOADS, Workload, load_workload, peak, read

from ._options import Compiler, Device, Out, Workloads
from ._table import MIB, Record, Row, cell, table, write_json
from ._torch import fresh_dynamo

Dtype = enum.StrEnum("Dtype", ["bfloat16", "float32"])
_WORKLOADS = [name for name in WORKLOADS if name not in FAMILIES]


def measure(workload: Workload, compiler: str, budget: str) -> Record:
    """Returns one workload's peaks, in bytes. The reserved ones are None on the CPU."""
    plain = workload.step(workload.loss_function())
    plain()
    eager = read(plain, workload.device)
    spec = {"compile": {"compiler": compiler}}
    loss = tightfit.compile(workload.loss_function(), spec, budget=budget)
    first = peak(workload.step(loss), workload.device)
    later, report = read(workload.step(loss), workload.device), tightfit.report(loss)
    return {
        "workload": workload.name,
        "eager": eager.peak,
        "eager_reserved": eager.reserved,
        "budget": report.budget,
        "predicted": report.predicted_peak,
        "first_step": first,
        "later_step": later.peak,
        "reserved": later.reserved,
    }


def peaks(
    workload: Workloads = _WORKLOADS,
    compiler: Compiler = Compiler.inductor,
    budget: Annotated[str, typer.Option(help="tightfit's budget.")] = "75%",
    dtype: Dtype = Dtype.bfloat16,
    device: Device = "cuda",
    against: Annotated[
        Path | None, typer.Option(exists=True, help="The --out of another machine.")
    ] = None,
    out: Out = None,
) -> None:
    """Measure eager's and tightfit's peaks from the first step. Exits with 1 if one is over."""
    setting = {"compiler": compiler.value, "budget": budget, "dtype": dtype.value}
    others = json.loads(against.read_text())["peaks"] if against else []
    found, rows = [], []
    for name in workload:
        with fresh_dynamo():
            loaded = _cast(load_workload(name, device), getattr(torch, dtype.value))
            found.append(measure(loaded, compiler.value, budget))
        typer.echo(found[-1], err=True)
        write_json(out, setting | _machine(loaded.device) | {"peaks": found})
        rows.append(_row(name, found[-1]))
        rows += [_row(f"  in {against}", each) for each in others if each["workload"] == name]
        del loaded
        gc.collect()
    typer.echo(table(rows))
    over = (max(each["first_step"], each["later_step"]) > (each["budget"] or 0) for each in found)
    raise typer.Exit(int(any(over)))


def _cast(workload: Workload, dtype: torch.dtype) -> Workload:
    """Casts on the device, as for the stored figures. Casting first changes the reserved peaks."""

    def cast(value: Any) -> Any:
        return value.to(dtype) if torch.is_tensor(value) and value.is_floating_point() else value

    batch = workload.batch
    batch = (
        tuple(map(cast, batch)) if isinstance(batch, tuple) else {k: cast(batch[k]) for k in batch}
    )
    return Workload(workload.name, workload.model.to(dtype), batch)


def _machine(device: torch.device) -> dict[str, object]:
    if device.type != "cuda":
        return {"torch": torch.__version__, "device": "cpu"}
    free, total = torch.cuda.mem_get_info(device)
    return {
        "torch": torch.__version__,
        "device": torch.cuda.get_device_name(device),
        "outside_the_allocator": total - free - torch.cuda.memory_reserved(device),
    }


def _row(name: str, record: Record) -> Row:
    sizes = {k.replace("_", " "): cell(v, unit=MIB) for k, v in record.items() if k != "workload"}
    error = record["predicted"] / record["later_step"] - 1
    return {"MiB": name, **sizes, "prediction error": f"{error:+.1%}"}
