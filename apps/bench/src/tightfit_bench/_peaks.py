"""The `peaks` command: what fixed programs hold on a card, beside what tightfit predicted.

Its figures from one machine can be set against another's, which is how the null GPU is checked.
"""

import dataclasses
import enum
import gc
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

import tightfit
from tightfit_measure import WORKLOADS, Workload, WorkloadError, load_workload, peak, read

from ._options import Compiler, Device, Out, write_json
from ._results import MIB
from ._table import table
from ._torch import fresh_dynamo

Dtype = enum.StrEnum("Dtype", ["bfloat16", "float32"])


@dataclass(frozen=True, kw_only=True)
class Peaks:
    """One workload's peaks, in bytes. The reserved ones are None on the CPU."""

    workload: str
    eager: int
    eager_reserved: int | None
    budget: int | None
    predicted: int
    first_step: int
    later_step: int
    reserved: int | None


def measure(workload: Workload, compiler: str, budget: str) -> Peaks:
    plain = workload.step(workload.loss_function())
    plain()
    eager = read(plain, workload.device)
    spec = {"compile": {"compiler": compiler}}
    loss = tightfit.compile(workload.loss_function(), spec, budget=budget)
    first = peak(workload.step(loss), workload.device)
    later, report = read(workload.step(loss), workload.device), tightfit.report(loss)
    return Peaks(
        workload=workload.name,
        eager=eager.peak,
        eager_reserved=eager.reserved,
        budget=report.budget,
        predicted=report.predicted_peak,
        first_step=first,
        later_step=later.peak,
        reserved=later.reserved,
    )


def peaks(
    workload: Annotated[
        list[str] | None, typer.Option(help="Repeatable. Default: all the built-in ones.")
    ] = None,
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
    found: list[Peaks] = []
    try:
        for name in workload or WORKLOADS:
            with fresh_dynamo():
                loaded = _cast(load_workload(name, device), getattr(torch, dtype.value))
                found.append(measure(loaded, compiler.value, budget))
            typer.echo(found[-1], err=True)
            setting = {"compiler": compiler.value, "budget": budget, "dtype": dtype.value}
            rows = [dataclasses.asdict(each) for each in found]
            write_json(out, setting | _machine(loaded.device) | {"peaks": rows})
            del loaded
            gc.collect()
    except (WorkloadError, tightfit.SpecError, tightfit.BudgetError) as error:
        raise typer.BadParameter(str(error)) from None
    fields = [field.name for field in dataclasses.fields(Peaks)][1:]
    others = json.loads(against.read_text())["peaks"] if against else []
    header = ["MiB", *(name.replace("_", " ") for name in fields), "prediction error"]
    cells = []
    for row in rows:
        cells.append(_cells(row["workload"], row, fields))
        theirs = (each for each in others if each["workload"] == row["workload"])
        cells += [_cells(f"  in {against}", each, fields) for each in theirs]
    typer.echo(table(header, cells))
    over = (max(each.first_step, each.later_step) > (each.budget or 0) for each in found)
    raise typer.Exit(int(any(over)))


def _cast(workload: Workload, dtype: torch.dtype) -> Workload:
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


def _cells(name: str, row: dict[str, Any], fields: list[str]) -> list[str]:
    sizes = ("" if row[field] is None else f"{row[field] / MIB:.1f}" for field in fields)
    return [name, *sizes, f"{row['predicted'] / row['later_step'] - 1:+.1%}"]
