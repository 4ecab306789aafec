"""The `families` command: today's models with LoRA and dropout, beside their checkpointing."""

import gc
import math
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import torch
import typer

import tightfit
from tightfit_measure import FAMILIES, Workload, load_family, read, time_pairs

from ._options import Compiler, Device, Out, check_names
from ._recipes import as_one_document, warmed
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

    Exits with 1 if tightfit refuses that peak or goes over it.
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
    raise typer.Exit(int(not all(map(_fits, found))))


def _measured(load: Callable[[], Workload], compiler: str, pairs: int, floor: bool) -> Record:
    """Peaks are in bytes above the weights. FLOPs are those that ran."""
    workload = load()
    device, theirs = workload.device, workload.step(workload.loss_function())
    plain = read(theirs, device).flops
    _checkpoint(workload.model)
    peer = read(warmed(theirs), device)

    def fitted(budget: int | str, pairs: int = 0) -> Record:
        gc.collect()
        _checkpoint((own := load()).model)  # As a script has it. tightfit takes it over.
        with fresh_dynamo():
            tightfit.apply(own.model, {"compile": {"compiler": compiler}}, budget=budget)
            try:
                reading = read(ours := warmed(own.step(own.loss_function())), device)
            except tightfit.BudgetError as error:
                typer.echo(error, err=True)
                return {}
            return {
                "peak": reading.peak,
                "flops": reading.flops,
                "planned_extra": tightfit.report(own.model).extra_compute,
                "time_ratio": time_pairs(ours, theirs, device, pairs=pairs).ratio
                if pairs
                else None,
            }

    return {
        "plain_flops": plain,
        "checkpointed": {"peak": peer.peak, "flops": peer.flops},
        "min": fitted("min") if floor else {},
        "at_that_peak": fitted(peer.peak, pairs),
    }


def _fits(record: Record) -> bool:
    return bool(record["at_that_peak"].get("peak", math.inf) <= record["checkpointed"]["peak"])


def _checkpoint(model: Any) -> None:
    model.gradient_checkpointing_enable()


def _row(unit: str, record: Record) -> Row:
    size = partial(cell, style=".2f", unit=MIB * (1024 if unit == "GiB" else 1))
    plain, theirs, ours = (record[key] for key in ("plain_flops", "checkpointed", "at_that_peak"))
    lowest, repeated = record["min"].get("peak"), theirs["flops"] - plain
    extra = (ours["flops"] - plain, ours["planned_extra"] * plain) if ours else (None, None)
    return {
        "family": record["family"],
        f"checkpointed, {unit}": size(theirs["peak"]),
        "tightfit at min": size(lowest),
        "min / checkpointed": cell(lowest, ".2f", theirs["peak"]),
        "tightfit at that peak": size(ours.get("peak")) or "refused",
        "recomputed / checkpointed": cell(extra[0], ".2f", repeated),
        "the same, as planned": cell(extra[1], ".2f", repeated),
        "time / checkpointed": cell(ours.get("time_ratio"), ".2f"),
    }
