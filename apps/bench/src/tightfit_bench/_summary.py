"""Frontier results as text: each workload's points, then the figures against their goals."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer

from ._results import MIB, Point, Series, load
from ._table import table
from ._targets import HEADLINE, Figure, figures

_POINT_HEADER = (
    "Point",
    "Budget MiB",
    "Peak MiB",
    "Predicted MiB",
    "GFLOP",
    "Step ms",
    "Time / uncompiled",
    "Time / rival",
    "Planning s",
    "Gap to bound",
)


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
    yield table(_POINT_HEADER, map(_row, series.points))
    for failure in series.failures:
        label = f"{failure.method} {failure.setting}".strip()
        verb = "failed" if failure.floor is None else "refused"
        first_line, _, _ = failure.message.partition("\n")
        yield f"{label} {verb}: {first_line}"


def _row(point: Point) -> list[str]:
    plan = point.plan
    return [
        point.label,
        _cell(point.budget, ".1f", MIB),
        _cell(point.peak, ".1f", MIB),
        _cell(plan.predicted_peak if plan else None, ".1f", MIB),
        _cell(point.flops, ".1f", 1e9),
        _cell(point.seconds, ".1f", 1e-3),
        _cell(point.time_vs_uncompiled, ".3f"),
        f"{point.time_vs_rival:.3f} ({point.rival})" if point.rival else "",
        _cell(plan.planning_seconds if plan else None, ".2f"),
        _cell(1 - plan.lower_bound / plan.cost if plan and plan.cost else None, ".1%"),
    ]


def _cell(value: float | None, style: str, unit: float = 1) -> str:
    return "" if value is None else format(value / unit, style)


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
        rows.append([row[0].name, goal, *map(_verdict, row)])
    return table(["Figure", "At most", *scopes], rows)


def _verdict(figure: Figure) -> str:
    if figure.value is None:
        return "-"
    text = "no point" if math.isinf(figure.value) else format(figure.value, figure.style)
    return f"{text} (missed)" if figure.missed else text
