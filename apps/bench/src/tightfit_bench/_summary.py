"""Frontier results as text: each workload's points, then the figures against their goals."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer

from ._results import Point, Series, load
from ._table import MIB, Row, cell, table
from ._targets import HEADLINE, Figure, figures


def show(files: Annotated[list[Path], typer.Argument(help="What `frontier` wrote.")]) -> None:
    """Print the tables of one or more finished or cut-off frontier runs."""
    typer.echo(summary(load(files)))


def summary(results: Sequence[Series]) -> str:
    sections = [section for series in results for section in _points(series)]
    for setup in dict.fromkeys((series.compiler, series.machine) for series in results):
        group = [series for series in results if (series.compiler, series.machine) == setup]
        sections += [f"## Targets: {', '.join(setup)}", _targets(group)]
    return "\n\n".join(sections)


def _points(series: Series) -> Iterator[str]:
    yield f"## {series.workload}: {series.compiler}, {series.machine}"
    if series.points:
        yield table(map(_row, series.points))
    for failure in series.failures:
        verb = "failed" if failure.floor is None else "refused"
        first_line, _, _ = failure.message.partition("\n")
        yield f"{failure.label} {verb}: {first_line}"


def _row(point: Point) -> Row:
    plan = point.plan
    return {
        "Point": point.label,
        "Budget MiB": cell(point.budget, unit=MIB),
        "Peak MiB": cell(point.peak, unit=MIB),
        "Predicted MiB": cell(plan.predicted_peak, unit=MIB) if plan else "",
        "GFLOP": cell(point.flops, unit=1e9),
        "Step ms": cell(point.seconds, unit=1e-3),
        "Time / uncompiled": cell(point.time_vs_uncompiled, ".3f"),
        "Time / rival": f"{point.time_vs_rival:.3f} ({point.rival})" if point.rival else "",
        "Planning s": f"{plan.planning_seconds:.2f}" if plan else "",
        "Gap to bound": f"{1 - plan.lower_bound / plan.cost:.1%}"
        if plan and plan.cost and plan.lower_bound is not None
        else "",
    }


def _targets(group: Sequence[Series]) -> str:
    scopes = {series.workload: [series] for series in group}
    headline = [series for series in group if series.workload in HEADLINE]
    if 1 < len(headline) < len(group):
        scopes["+".join(series.workload for series in headline)] = headline
    if len(group) > 1:
        scopes["All"] = list(group)
    rows = []
    for row in zip(*map(figures, scopes.values()), strict=True):
        goal = next((format(f.goal, f.style) for f in row if f.goal is not None), "")
        verdicts = zip(scopes, map(_verdict, row), strict=True)
        rows.append({"Figure": row[0].name, "At most": goal, **dict(verdicts)})
    return table(rows)


def _verdict(figure: Figure) -> str:
    if figure.value is None:
        return "-"
    text = "no point" if math.isinf(figure.value) else format(figure.value, figure.style)
    return f"{text} (missed)" if figure.missed else text
