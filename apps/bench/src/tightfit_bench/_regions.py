"""The `regions` command: each Llama layer as a compiled region, beside the `inductor` compiler.

The first step pays for everything that a user's would: tracing, planning, probing the C++ compiler
and building kernels.
"""

import statistics
from collections.abc import Callable
from typing import Annotated, Any

import torch
import typer

import tightfit

from ._options import Out
from ._planning import llama
from ._processes import Stepper, race, save, timed
from ._table import Record, Row, table

_LENGTH = 256
"""The tokens in each row of the `llama` workload's one batch."""
REGIONAL = "tightfit, regional"

_LAYERS = {"compile": {"compiler": "regional", "regions": [{"modules": ["*.layers.*"]}]}}
CONTENDERS: dict[str, Callable[[Any], Any]] = {
    REGIONAL: lambda loss: tightfit.compile(loss, _LAYERS, fullgraph=True),
    "tightfit, inductor": lambda loss: tightfit.compile(loss, fullgraph=True),
    "torch.compile": lambda loss: torch.compile(loss, fullgraph=True),
}


def _stepper(name: str, layers: int) -> Stepper:
    torch.manual_seed(0)
    workload = llama(layers)
    loss = CONTENDERS[name](workload.loss_function())
    return lambda _: timed(workload.model, lambda: workload.forward(loss))


def regions(
    layers: Annotated[int, typer.Option(min=1, help="Llama depth.")] = 16,
    rounds: Annotated[int, typer.Option(min=1, help="Alternating steps of each.")] = 9,
    out: Out = None,
) -> None:
    """Time a cold-cache first step and the later steps, regional beside the `inductor` compiler."""
    first, later = race(_stepper, CONTENDERS, layers, [_LENGTH] * 2, rounds)
    results = [
        {
            "contender": name,
            "first_seconds": first[name][0].seconds,
            "step_seconds": statistics.median(each[name] for each in later),
            "first_over_regional": first[name][0].seconds / first[REGIONAL][0].seconds,
            "regional_step_over_this": statistics.median(t[REGIONAL] / t[name] for t in later),
        }
        for name in CONTENDERS
    ]
    save(out, layers, results)
    typer.echo(table(map(_row, results)))


def _row(result: Record) -> Row:
    return {
        "Compiler": result["contender"],
        "First step, s": f"{result['first_seconds']:.1f}",
        "/ regional's": f"{result['first_over_regional']:.2f}",
        "Step, s": f"{result['step_seconds']:.3f}",
        "Regional's step / this": f"{result['regional_step_over_this']:.2f}",
    }
