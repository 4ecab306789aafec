"""The `jobs` command: whole iterations, beside what an expert stacks by hand."""

from collections.abc import Iterator
from typing import Annotated

import typer

from tightfit_measure import read, time_pairs

from ._options import Compiler, Device, Pairs, check_names
from ._recipes import SHAPES, Job, Step, warmed
from ._table import MIB, Record, publish
from ._torch import fresh_dynamo

_JOBS = list(SHAPES)


def jobs(
    job: Annotated[list[str], typer.Option(help="Repeatable.")] = _JOBS,
    compiler: Compiler = Compiler.inductor,
    device: Device = "cpu",
    pairs: Pairs = 5,
) -> None:
    """Run AdamW iterations plain, checkpointed, by the expert's recipe and under tightfit."""
    check_names(job, SHAPES, "job")
    publish(row for name in job for row in _rows(name, compiler.value, device, pairs))


def _rows(job: str, compiler: str, device: str, pairs: int) -> Iterator[Record]:
    shape = SHAPES[job]
    plain, expert = warmed(Job(shape, device).plain()), warmed(Job(shape, device).expert())
    needed = read(plain, device).flops

    def row(recipe: str, run: Step) -> Record:
        reading = read(run, device)
        ratio = 1 if run is expert else time_pairs(run, expert, device, pairs=pairs).ratio
        return {
            "job": job,
            "recipe": recipe,
            "peak, MiB": f"{reading.peak / MIB:.1f}",
            "GFLOP": f"{reading.flops / 1e9:.1f}",
            "recomputed": f"{(reading.flops - needed) / 1e9:.1f}",
            "time / expert": f"{ratio:.2f}",
        }

    yield row("plain", plain)
    yield row("checkpointed", warmed(Job(shape, device).checkpointed()))
    yield row("expert", expert)
    for name, budget in ("min", "min"), ("the expert's peak", read(expert, device).peak):
        with fresh_dynamo():
            yield row(f"tightfit at {name}", warmed(Job(shape, device).fitted(compiler, budget)))
