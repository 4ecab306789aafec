"""The options that several commands share."""

import enum
import json
from pathlib import Path
from typing import Annotated

import typer

Compiler = enum.StrEnum("Compiler", ["eager", "inductor"])
Device = Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")]
Pairs = Annotated[int, typer.Option(min=1, help="Alternating pairs behind each time.")]
Out = Annotated[Path | None, typer.Option(help="Also write the figures as JSON.")]


def write_json(path: Path | None, document: object) -> None:
    """Replaces the file in one move, so that a killed run never leaves half of it."""
    if path is not None:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"{path.name}.partial")
        draft.write_text(json.dumps(document, indent=1) + "\n")
        draft.replace(path)
