"""The options that several commands share."""

import enum
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Annotated

import typer

Compiler = enum.StrEnum("Compiler", ["eager", "inductor"])
Device = Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")]
Workloads = Annotated[list[str], typer.Option(help="A name or file.py:function; repeatable.")]
Pairs = Annotated[int, typer.Option(min=1, help="Alternating pairs behind each time.")]
Out = Annotated[Path | None, typer.Option(help="Also write the figures as JSON.")]


def check_names(names: Iterable[str], known: Collection[str], kind: str) -> None:
    for name in names:
        if name not in known:
            raise typer.BadParameter(f"{name!r} is not a {kind}. Choose from {', '.join(known)}.")
