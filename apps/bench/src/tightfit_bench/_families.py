"""The `families` command: today's models with LoRA and dropout, beside their checkpointing."""

import gc
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import torch
import typer

import tightfit
from tightfit_measure import FAMILIES, Workload, load_family, read, time_pairs

from ._options import Compiler, Device, Out, check_names
from ._recipes import Step, as_one_document, warmed
from ._table import MIB, Record, Row, cell, publish
from ._torch import fresh_dynamo

_FAMILIES = list(FAMILIES)


def families(
    family: Annotated[list[str], typer.Option(help="Repeatable.")] = _FAMILIES,
    small: Annotated[
        bool, typer.Option(help="The small forms in float32, not the real widths in bfloat16.")
    ] = False,
    layers: Annotated[int | None, typer.Option(min=1, help="2, or 8 if small.")] = None,
    length: Annotated[int | None, typer.Option(min=2, help="16,384, or 1,024 if small.")] = None,
    compiler: Compiler = Compiler.eager,
    device: Device = "cuda",
    pairs: Annotated[int, typer.Option(min=0, help="Alternating pairs to time, if any.")] = 0,
    floor: Annotated[bool, typer.Option(help="Also run at `min`.")] = True,
    out: Out = None,
) -> None:
    """Run each family checkpointed, and under tightfit at `min` and at checkpointing's peak.

    Exits with 1 if tightfit goes over that peak.
    """
    check_names(family, FAMILIES, "family")
    dtype = torch.float32 if small else torch.bfloat16
    load = partial(load_family, device=device, real=not small, layers=layers, length=length)
    with as_one_document():
        records = (
            {"family": name}
            | _measured(partial(load, name, dtype=dtype), compiler.value, pairs, floor)
            for name in family
        )
        found = publish(records, partial(_row, "MiB" if small else "GiB"), out)
    raise typer.Exit(int(any(each["peak"] > each["checkpointed_peak"] for each in found)))


def _measured(load: Callable[[], Workload], compiler: str, pairs: int, floor: bool) -> Record:
    """Peaks are in bytes above the weights. FLOPs are those that ran."""
    workload = load()
    device, theirs = workload.device, workload.step(workload.loss_function())
    plain = read(theirs, device).flops
    _checkpoint(workload.model)
    peer = read(warmed(theirs), device)

    def fitted(budget: int | str) -> Step:
        _checkpoint((own := load()).model)  # As a script has it. tightfit takes it over.
        tightfit.apply(own.model, {"compile": {"compiler": compiler}}, budget=budget)
        return warmed(own.step(own.loss_function()))

    with fresh_dynamo():
        lowest = read(fitted("min"), device).peak if floor else None
    gc.collect()
    with fresh_dynamo():
        reading = read(ours := fitted(peer.peak), device)
        ratio = time_pairs(ours, theirs, device, pairs=pairs).ratio if pairs else None
    return {
        "plain_flops": plain,
        "checkpointed_peak": peer.peak,
        "checkpointed_flops": peer.flops,
        "peak_at_min": lowest,
        "peak": reading.peak,
        "flops": reading.flops,
        "time_ratio": ratio,
    }


def _checkpoint(model: Any) -> None:
    model.gradient_checkpointing_enable()


def _row(unit: str, record: Record) -> Row:
    size = partial(cell, style=".2f", unit=MIB * (1024 if unit == "GiB" else 1))
    theirs, lowest = record["checkpointed_peak"], record["peak_at_min"]
    extra = (record[key] - record["plain_flops"] for key in ("flops", "checkpointed_flops"))
    return {
        "family": record["family"],
        f"checkpointed, {unit}": size(theirs),
        "tightfit at min": size(lowest),
        "min / checkpointed": cell(lowest and lowest / theirs, ".2f"),
        "tightfit at that peak": size(record["peak"]),
        "recomputed / checkpointed": cell(next(extra) / next(extra), ".2f"),
        "time / checkpointed": cell(record["time_ratio"], ".2f"),
    }
