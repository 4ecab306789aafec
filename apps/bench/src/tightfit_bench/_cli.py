"""The list of commands. Each lives in the module that does its work."""

import typer

from . import _solvers

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Measure tightfit beside its peers."""


app.command("solvers")(_solvers.solvers)
