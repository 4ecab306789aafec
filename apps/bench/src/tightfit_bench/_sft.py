"""The `sft` command: the main job under TRL, with a total and with other ways to make it fit."""

import multiprocessing
import statistics
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import numpy as np
import typer

from ._options import Compiler, Device, Out, Pairs
from ._table import Record, Row, table, write_json

if TYPE_CHECKING:
    from ._sft_script import Script, Update

_WARM_UP = 2
"""The untimed updates. The second is the first one that runs with the optimizer's state."""
_GIB = 2**30
_LENGTHS = [8192, 8192]


def sft(
    contenders: Annotated[
        list[str], typer.Argument(help="trl, liger, expert or a total. The first is the reference.")
    ],
    length: Annotated[
        list[int], typer.Option(min=2, help="Repeatable: each micro-batch's tokens.")
    ] = _LENGTHS,
    layers: Annotated[int, typer.Option(min=1)] = 32,
    width: Annotated[int, typer.Option(min=32)] = 4096,
    compiler: Compiler = Compiler.inductor,
    device: Device = "cuda",
    pairs: Pairs = 5,
    wait_for: Annotated[
        Path | None, typer.Option(help="Compile, but time nothing until this file exists.")
    ] = None,
    out: Out = None,
) -> None:
    """Fine-tune with SFTTrainer, a process for each contender. Exits with 1 if one fails."""
    from ._sft_script import Script  # TRL takes seconds to import.

    script = Script(layers, width, length, _WARM_UP + pairs, compiler.value, device)
    found = _take_turns(contenders, script, wait_for)
    whole = {name: updates for name, updates in found.items() if len(updates) == script.updates}
    rows = {name: _figures(updates, next(iter(whole.values()))) for name, updates in whole.items()}
    for row in rows.values():
        row["tokens_a_second"] = sum(script.lengths) / row["seconds"]
    write_json(out, rows)
    if rows:
        typer.echo(table(map(_row, rows, rows.values())))
    if failed := [name for name in found if name not in whole]:
        typer.echo(f"{', '.join(failed)} did not finish. See the errors above.", err=True)
        raise typer.Exit(1)


def _take_turns(
    contenders: list[str], script: "Script", wait_for: Path | None
) -> dict[str, list["Update"]]:
    """Runs the contenders: all compile at once, then each has the device alone for its updates."""
    from ._sft_script import train

    context, pipes, processes = multiprocessing.get_context("spawn"), {}, []
    found: dict[str, list[Update]] = {name: [] for name in contenders}
    try:
        for name in found:
            pipes[name], theirs = context.Pipe()
            processes.append(context.Process(target=train, args=(theirs, name, script)))
            processes[-1].start()
            theirs.close()
        together, alone = [*found], [[name] for name in found]
        for group in [together] * _WARM_UP + alone * (script.updates - _WARM_UP) + [together]:
            while group is not together and wait_for and not wait_for.exists():
                time.sleep(1)
            for name in group:
                with suppress(OSError):  # A contender that has failed leaves the others to go on.
                    pipes[name].send(None)
            for name in group:
                with suppress(EOFError, OSError):
                    found[name].append(pipes[name].recv())
                    typer.echo(f"{name}: {found[name][-1]}", err=True)
        for process in processes:
            process.join()
    finally:
        for process in processes:
            process.kill()
    return found


def _figures(ours: list["Update"], theirs: list["Update"]) -> Record:
    timed = list(zip(ours, theirs, strict=True))[_WARM_UP:]
    got, want = (np.asarray(each[0].gradient, np.float64) for each in (ours, theirs))
    return {
        "allocated": ours[-1].allocated,
        "reserved": ours[-1].reserved,
        "first_seconds": ours[0].seconds,
        "seconds": statistics.median(each.seconds for each, _ in timed),
        "ratio": statistics.median(each.seconds / other.seconds for each, other in timed),
        "gradient_error": float(np.linalg.norm(got - want) / np.linalg.norm(want)),
        "losses": [each.loss for each in ours],
    }


def _row(name: str, figures: Record) -> Row:
    return {
        "contender": name,
        "allocated, GiB": f"{figures['allocated'] / _GIB:.2f}",
        "reserved, GiB": f"{figures['reserved'] / _GIB:.2f}",
        "first update, s": f"{figures['first_seconds']:.0f}",
        "later, s": f"{figures['seconds']:.3f}",
        "tokens a second": f"{figures['tokens_a_second']:,.0f}",
        "time / the first's": f"{figures['ratio']:.3f}",
        "gradient's distance": f"{figures['gradient_error']:.2%}",
    }
