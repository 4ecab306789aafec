"""The `overhead` command: what tightfit's checks add to each graph call."""

from collections.abc import Callable
from typing import Any

import torch
import typer
from torch._dynamo.backends.common import aot_autograd

import tightfit
from tightfit_measure import time_pairs
from tightfit_regional import compiler

_SPEC = {"remat": {"budget": "1MiB"}, "compile": {"compiler": "eager"}}
_STEPS = 500
"""Steps in each timed run, so that it lasts far longer than the clock's resolution."""


def _one_graph(x: torch.Tensor) -> torch.Tensor:
    return x.sin().sum()


def _three_graphs(x: torch.Tensor) -> torch.Tensor:
    x = x.sin()
    torch._dynamo.graph_break()
    x = x.cos()
    torch._dynamo.graph_break()
    return x.sin().sum()


def overhead() -> None:
    """Time tiny steps under a budget beside the same graphs with no checks."""
    x = torch.ones(4, requires_grad=True)

    def warmed(loss: Callable[..., Any]) -> Callable[[], None]:
        def steps() -> None:
            for _ in range(_STEPS):
                loss(x).backward()

        steps()
        return steps

    for function, graphs in (_one_graph, 1), (_three_graphs, 3):
        unchecked = aot_autograd(fw_compiler=compiler("eager"))
        theirs = warmed(torch.compile(function, backend=unchecked))
        timing = time_pairs(warmed(tightfit.compile(function, _SPEC)), theirs, pairs=15)
        added = (timing.ours - timing.theirs) / _STEPS / graphs
        typer.echo(f"{graphs} in a step: {added * 1e6:.1f} microseconds more for each graph call")
