"""Races contenders, each in a new process with an empty cache, so that it pays a full startup.

Only one process works at a time. The later steps alternate between the contenders, which cancels
the machine's drift.
"""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import typer

from ._table import Record, write_json

FORMAT = 1


class Timed(NamedTuple):
    """One step. Its processor seconds include those of the compilers that it ran."""

    processor_seconds: float
    seconds: float
    loss: float


Stepper = Callable[[int], Timed]
"""Runs one step on rows of the given length."""
Make = Callable[[str, int], Stepper]
"""Builds the stepper from a contender's name and the number of layers."""


def timed(model: torch.nn.Module, forward: Callable[[], Any]) -> Timed:
    used, start = sum(os.times()[:4]), time.perf_counter()
    (loss := forward()).backward()
    model.zero_grad()
    return Timed(sum(os.times()[:4]) - used, time.perf_counter() - start, loss.item())


def race(
    make: Make, names: Iterable[str], layers: int, lengths: list[int], rounds: int
) -> tuple[dict[str, list[Timed]], list[dict[str, float]]]:
    """Returns each contender's steps at `lengths`, and each later round's seconds at the first."""
    steps, first = {}, {}
    with ExitStack() as stack:
        for name in names:
            steps[name] = stack.enter_context(in_process(make, name, layers))
            first[name] = list(map(steps[name], lengths))
            typer.echo(f"{name}: {first[name]}", err=True)
        later = [{name: steps[name](lengths[0]).seconds for name in steps} for _ in range(rounds)]
    losses = [each[-1].loss for each in first.values()]
    if max(losses) - min(losses) > 1e-4 * abs(losses[0]):
        raise RuntimeError(f"The contenders disagree on the loss, so no time counts: {losses}")
    return first, later


def save(out: Path | None, layers: int, results: list[Record]) -> None:
    setting = {"format": FORMAT, "torch": torch.__version__, "layers": layers}
    write_json(out, setting | {"results": results})


@contextmanager
def in_process(make: Make, name: str, layers: int) -> Iterator[Stepper]:
    """Calls `make(name, layers)` in a new process, and yields a proxy for its result."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()

    def ask(length: int) -> Any:
        try:
            ours.send(length)
            return ours.recv()
        except (EOFError, OSError):
            raise RuntimeError(f"The process for {name!r} ended. See its error above.") from None

    with tempfile.TemporaryDirectory() as cache, ours:
        process = context.Process(target=_serve, args=(theirs, make, name, layers))
        # Inductor keeps precompiled headers under the temporary folder, whatever its cache is.
        with mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=cache, TMPDIR=cache):
            process.start()
        theirs.close()
        try:
            yield ask
            ours.send(None)
            process.join()
        finally:
            process.kill()
            process.join()


def _serve(pipe: Connection, make: Make, name: str, layers: int) -> None:
    step = make(name, layers)
    while (length := pipe.recv()) is not None:
        pipe.send(step(length))
