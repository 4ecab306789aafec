"""A command's output: a Markdown table, which pastes into the manual, and a JSON file."""

import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import typer

MIB = 2**20

Record = dict[str, Any]
"""The figures of one measurement, as they go into the JSON file."""
Row = Mapping[str, object]
"""The cells of one line of a table, by the title of their column."""


def cell(value: float | None, style: str = ".1f", unit: float = 1) -> str:
    """Returns `value` in `unit`s, or an empty cell if it was not measured."""
    return "" if value is None else format(value / unit, style)


def table(rows: Iterable[Row]) -> str:
    """Lays out one or more rows that have the same titles, with the columns aligned."""
    rows = list(rows)
    cells = [list(rows[0]), *([str(each) for each in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def publish(
    records: Iterable[Record], row: Callable[[Record], Row] = dict, out: Path | None = None
) -> list[Record]:
    """Logs and saves each record as soon as it is measured. Then prints and returns them all."""
    found = []
    for record in records:
        found.append(record)
        typer.echo(record, err=True)
        write_json(out, found)
    typer.echo(table(map(row, found)))
    return found


def write_json(path: Path | None, document: object) -> None:
    """Replaces the file in one move, so that a killed run never leaves half of it."""
    if path is not None:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"{path.name}.partial")
        draft.write_text(json.dumps(document, indent=1) + "\n")
        draft.replace(path)
