"""What a program may rely on, as a set of lines. At a release, run this file to record it."""

import dataclasses
import importlib
import inspect
import re
from importlib.metadata import entry_points
from pathlib import Path

import typer.main

import tightfit
from tightfit._cli import app

RECORD = Path(__file__).with_name("released") / "surface.txt"
PACKAGES = ["tightfit"] + [
    f"tightfit_{name}"
    for name in ("graph", "graphtree", "knapsack", "measure", "regional", "remat", "report", "step")
]


def callable_lines(name, function):
    """A new argument with no default shows as a change to the line of required ones."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # an exception with no `__init__` of its own
        return
    for position, each in enumerate(parameters):
        place = position if each.kind <= each.POSITIONAL_OR_KEYWORD else each.kind.name.lower()
        if not each.name.startswith("_"):
            yield f"{name}: takes {each.name}, {place}"
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    required = [p.name for p in parameters if p.default is p.empty and p.kind not in variadic]
    yield f"{name}: requires {', '.join(required) or 'nothing'}"


def export_lines(name, value):
    yield name
    if callable(value) and name != "tightfit.PipelineSpec":
        yield from callable_lines(name, value)
    ours = [c for c in getattr(value, "__mro__", ()) if c.__module__.startswith("tightfit")]
    members = {key for each in ours for key in vars(each) if not re.match("_|model_", key)}
    if dataclasses.is_dataclass(value):
        members |= {field.name for field in dataclasses.fields(value)}
    for key in members:
        yield f"{name}.{key}"
        if inspect.isfunction(member := getattr(value, key, None)):
            yield from callable_lines(f"{name}.{key}", member)


def lines(packages=PACKAGES):
    for package in map(importlib.import_module, packages):
        for name in package.__all__:
            yield from export_lines(f"{package.__name__}.{name}", getattr(package, name))
    for name, command in typer.main.get_command(app).commands.items():
        yield from (f"tightfit {name} {flag}" for each in command.params for flag in each.opts)
    schema = tightfit.PipelineSpec.model_json_schema()
    for title, section in {"spec": schema, **schema["$defs"]}.items():
        yield from (f"{title}: {key}" for key in section.get("properties", ()))
    for group in ("compilers", "policies", "solvers"):
        yield from (f"{group}: {point.name}" for point in entry_points(group=f"tightfit.{group}"))


if __name__ == "__main__":
    RECORD.write_text("\n".join(sorted({*RECORD.read_text().splitlines(), *lines()})) + "\n")
