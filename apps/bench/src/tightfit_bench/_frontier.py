"""The `frontier` command: sweep workloads and compilers, saving after every point."""

import enum
import itertools
from pathlib import Path
from typing import Annotated

import typer

from tightfit_measure import load_workload

from ._options import Compiler, Device, Pairs, Workloads
from ._results import Series, save
from ._summary import summary
from ._sweep import Sweep
from ._targets import HEADLINE, broken

WORKLOADS = [*HEADLINE, "unet", "t5"]
DIALS = [1.0, 0.7, 0.5, 0.3, 0.2, 0.1, 0.05, 0.0]
COMPILERS = [Compiler.inductor]

Cost = enum.StrEnum("Cost", ["flops", "roofline", "profile"])


def frontier(
    workload: Workloads = WORKLOADS,
    compiler: Annotated[list[Compiler], typer.Option(help="Repeatable.")] = COMPILERS,
    dial: Annotated[
        list[float],
        typer.Option(min=0, max=1, help="torch's activation_memory_budget; repeatable."),
    ] = DIALS,
    cost: Annotated[
        Cost | None,
        typer.Option(help="Default: flops at the peers' peaks, roofline at the other budgets."),
    ] = None,
    device: Device = "cpu",
    timing: Annotated[bool, typer.Option(help="Time the steps.")] = True,
    pairs: Pairs = 7,
    chain: Annotated[bool, typer.Option(help="Let deep models run as chains of blocks.")] = True,
    out: Annotated[Path, typer.Option(dir_okay=False, help="Rewritten after every point.")] = Path(
        "frontier.json"
    ),
) -> None:
    """Run tightfit beside eager, stock torch.compile and block checkpointing.

    Exits with 1 if tightfit crashed or went over a budget.
    """
    # All at once, so that a mistyped name shows now and not an hour in.
    workloads = [load_workload(name, device) for name in dict.fromkeys(workload)]
    results: list[Series] = []
    for loaded, name in itertools.product(workloads, dict.fromkeys(compiler)):
        sweep = Sweep(
            loaded,
            name.value,
            cost.value if cost else None,
            pairs if timing else 0,
            "auto" if chain else "never",
        )
        finished = results
        for series in sweep.run(dict.fromkeys(dial)):
            results = [*finished, series]
            save(out, results)
    typer.echo(summary(results))
    raise typer.Exit(int(any(map(broken, results))))
