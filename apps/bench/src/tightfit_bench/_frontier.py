"""The `frontier` command: sweep workloads and compilers, saving after every point."""

import enum
from pathlib import Path
from typing import Annotated

import typer

from tightfit_measure import WorkloadError, load_workload

from ._options import Compiler, Device, Pairs
from ._results import MIB, Series, save
from ._summary import summary
from ._sweep import Sweep, measure
from ._targets import HEADLINE, broken

WORKLOADS = (*HEADLINE, "unet", "t5")
DIALS = (1.0, 0.7, 0.5, 0.3, 0.2, 0.1, 0.05, 0.0)

Cost = enum.StrEnum("Cost", ["flops", "roofline", "profile"])


def frontier(
    workload: Annotated[
        list[str] | None,
        typer.Option(
            help=f"A name or file.py:function; repeatable. Default: {' '.join(WORKLOADS)}."
        ),
    ] = None,
    compiler: Annotated[
        list[Compiler] | None, typer.Option(help="Repeatable. Default: inductor.")
    ] = None,
    dial: Annotated[
        list[float] | None,
        typer.Option(
            min=0, max=1, help="torch's activation_memory_budget; repeatable. Default: 8 values."
        ),
    ] = None,
    cost: Annotated[
        Cost | None,
        typer.Option(help="Default: flops at the peers' peaks, roofline at the other budgets."),
    ] = None,
    device: Device = "cpu",
    timing: Annotated[bool, typer.Option(help="Time the steps.")] = True,
    pairs: Pairs = 7,
    out: Annotated[Path, typer.Option(dir_okay=False, help="Rewritten after every point.")] = Path(
        "frontier.json"
    ),
) -> None:
    """Run tightfit beside eager, stock torch.compile and block checkpointing.

    Exits with 1 if tightfit crashed or went over a budget.
    """
    sweeps = [
        Sweep(
            compiler=name.value,
            dials=tuple(dict.fromkeys(dial or DIALS)),
            cost=cost.value if cost else None,
            pairs=pairs if timing else 0,
        )
        for name in dict.fromkeys(compiler or [Compiler.inductor])
    ]
    try:  # All at once, so that a mistyped name shows now and not an hour in.
        workloads = [load_workload(name, device) for name in dict.fromkeys(workload or WORKLOADS)]
    except WorkloadError as error:
        raise typer.BadParameter(str(error)) from None

    results: list[Series] = []
    for loaded in workloads:
        for sweep in sweeps:
            finished, shown = results, 0
            for series in measure(loaded, sweep):
                results = [*finished, series]
                save(out, results)
                typer.echo(_progress(series, ran=len(series.points) > shown), err=True)
                shown = len(series.points)
    typer.echo(summary(results))
    raise typer.Exit(int(any(map(broken, results))))


def _progress(series: Series, ran: bool) -> str:
    if ran:
        point = series.points[-1]
        news = f"{point.label}: {point.peak / MIB:.1f} MiB, {point.flops / 1e9:.1f} GFLOP"
    else:
        failure = series.failures[-1]
        news = f"{failure.method} {failure.setting}: {failure.message}"
    return f"{series.workload}, {series.compiler}, {news}"
