"""The `jobs` command: whole iterations, beside what an expert stacks by hand."""

from collections.abc import Callable, Iterator
from typing import Annotated

import typer

from tightfit_measure import read, time_pairs

from ._options import Compiler, Device, Pairs
from ._recipes import SHAPES, Job, Shape, warmed
from ._results import MIB
from ._table import table
from ._torch import fresh_dynamo

_HEADER = "job", "recipe", "peak, MiB", "GFLOP", "recomputed", "time / expert"


def jobs(
    job: Annotated[
        list[str] | None, typer.Option(help=f"Repeatable. Default: {', '.join(SHAPES)}.")
    ] = None,
    compiler: Compiler = Compiler.inductor,
    device: Device = "cpu",
    pairs: Pairs = 5,
) -> None:
    """Run AdamW iterations plain, checkpointed, by the expert's recipe and under tightfit."""
    if unknown := [name for name in job or () if name not in SHAPES]:
        raise typer.BadParameter(f"There is no job {unknown[0]!r}. Use {', '.join(SHAPES)}.")
    rows = []
    for name in job or SHAPES:
        for row in _rows(SHAPES[name], compiler.value, device, pairs):
            rows.append([name, *row])
            typer.echo(", ".join(rows[-1]), err=True)
    typer.echo(table(_HEADER, rows))


def _rows(shape: Shape, compiler: str, device: str, pairs: int) -> Iterator[list[str]]:
    plain, expert = warmed(Job(shape, device).plain()), warmed(Job(shape, device).expert())
    needed = read(plain, device).flops

    def row(name: str, run: Callable[[], None]) -> list[str]:
        reading = read(run, device)
        ratio = 1 if run is expert else time_pairs(run, expert, device, pairs=pairs).ratio
        flops = (f"{count / 1e9:.1f}" for count in (reading.flops, reading.flops - needed))
        return [name, f"{reading.peak / MIB:.1f}", *flops, f"{ratio:.2f}"]

    yield row("plain", plain)
    yield row("checkpointed", warmed(Job(shape, device).checkpointed()))
    yield row("expert", expert)
    for name, budget in ("min", "min"), ("the expert's peak", read(expert, device).peak):
        with fresh_dynamo():
            yield row(f"tightfit at {name}", warmed(Job(shape, device).fitted(compiler, budget)))
