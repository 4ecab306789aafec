"""The `regions` command: each Llama layer as a compiled region, beside the `inductor` compiler.

Each contender lives in a new process with an empty cache, so its first step pays for everything
that a user's would: tracing, planning, probing the C++ compiler and building kernels. Only one
process works at a time. The later steps alternate between them, which cancels the machine's drift.
"""

import dataclasses
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import torch
import typer

import tightfit

from ._options import Out, write_json
from ._planning import llama
from ._processes import in_process
from ._table import table

FORMAT = 1
REGIONAL = "tightfit, regional"

_LAYERS = {"compile": {"compiler": "regional", "regions": [{"modules": ["*.layers.*"]}]}}
CONTENDERS: dict[str, Callable[[Any], Any]] = {
    REGIONAL: lambda loss: tightfit.compile(loss, _LAYERS, fullgraph=True),
    "tightfit, inductor": lambda loss: tightfit.compile(loss, fullgraph=True),
    "torch.compile": lambda loss: torch.compile(loss, fullgraph=True),
}


@dataclass(frozen=True)
class Result:
    contender: str
    first_seconds: float
    step_seconds: float
    first_over_regional: float
    regional_step_over_this: float
    """The median over rounds."""


def _stepper(name: str, layers: int) -> Callable[[], tuple[float, float]]:
    """Returns a function that runs one step, and returns its seconds and its loss."""
    torch.manual_seed(0)
    workload = llama(layers)
    loss = CONTENDERS[name](workload.loss_function())

    def step() -> tuple[float, float]:
        start = time.perf_counter()
        value = workload.backward(loss)
        workload.model.zero_grad()
        return time.perf_counter() - start, float(value)

    return step


_contender = partial(in_process, _stepper)


def measure(layers: int, rounds: int) -> list[Result]:
    steps, first, losses = {}, {}, {}
    with ExitStack() as stack:
        for name in CONTENDERS:
            steps[name] = stack.enter_context(_contender(name, layers))
            first[name], losses[name] = steps[name]()
            typer.echo(f"{name}: first step in {first[name]:.1f} s", err=True)
            steps[name]()
        timed = [{name: step()[0] for name, step in steps.items()} for _ in range(rounds)]
    if max(losses.values()) - min(losses.values()) > 1e-4 * abs(losses[REGIONAL]):
        raise RuntimeError(f"The contenders disagree on the loss, so no time counts: {losses}")
    return [
        Result(
            contender=name,
            first_seconds=first[name],
            step_seconds=statistics.median(times[name] for times in timed),
            first_over_regional=first[name] / first[REGIONAL],
            regional_step_over_this=statistics.median(t[REGIONAL] / t[name] for t in timed),
        )
        for name in CONTENDERS
    ]


def regions(
    layers: Annotated[int, typer.Option(min=1, help="Llama depth.")] = 16,
    rounds: Annotated[int, typer.Option(min=1, help="Alternating steps of each.")] = 9,
    out: Out = None,
) -> None:
    """Time a cold-cache first step and the later steps, regional beside the `inductor` compiler."""
    results = measure(layers, rounds)
    rows = [dataclasses.asdict(result) for result in results]
    setting = {"format": FORMAT, "torch": torch.__version__, "layers": layers}
    write_json(out, setting | {"results": rows})
    header = ["Compiler", "First step, s", "/ regional's", "Step, s", "Regional's step / this"]
    typer.echo(table(header, map(_cells, results)))


def _cells(result: Result) -> list[str]:
    return [
        result.contender,
        f"{result.first_seconds:.1f}",
        f"{result.first_over_regional:.2f}",
        f"{result.step_seconds:.3f}",
        f"{result.regional_step_over_this:.2f}",
    ]
