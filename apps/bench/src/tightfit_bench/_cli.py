"""The list of commands. Each lives in the module that does its work."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import typer

from tightfit import BudgetError, SpecError
from tightfit_measure import WorkloadError

from ._draw import draw
from ._families import families
from ._finetune import finetune
from ._frontier import frontier
from ._jobs import jobs
from ._larger import larger
from ._loss_head import loss_head
from ._node import node
from ._offload import offload
from ._overhead import overhead
from ._peaks import peaks
from ._planning import planning
from ._ranks import ranks
from ._regions import regions
from ._replay import replay
from ._sft import sft
from ._solvers import solvers
from ._startup import startup
from ._summary import show

app = typer.Typer(
    help="Measure tightfit beside its peers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@contextmanager
def _usage_errors() -> Iterator[None]:
    """Reports a bad workload, spec or budget as a usage error, with no traceback."""
    try:
        yield
    except (WorkloadError, SpecError, BudgetError) as error:
        raise typer.BadParameter(str(error)) from None


def _add(*commands: Callable[..., None]) -> None:
    for command in commands:
        app.command()(_usage_errors()(command))


_add(
    families, jobs, frontier, show, draw, finetune, sft, offload, peaks, loss_head
)  # Training steps.
_add(node, ranks)  # The same, on several ranks.
_add(larger)  # The same, with the weights on the host.
_add(overhead, planning, startup, regions, replay, solvers)  # tightfit's own machinery.
