"""The kinds of value that a spec holds: how each is read, written and shown in the JSON Schema."""

import numbers
import reprlib
from collections.abc import Callable, Mapping
from importlib.metadata import entry_points
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainSerializer, PlainValidator, WithJsonSchema

from tightfit._budget import parse_budget, parse_size, parse_total
from tightfit._spec.errors import choose, fold
from tightfit_step import Budget, spell_size


def installed(group: str) -> list[str]:
    """The names registered in an entry-point group. Nothing is imported."""
    return sorted(entry_points(group=group).names)


def _stage(group: str, what: str) -> Callable[[object], object]:
    def read(value: object) -> object:
        is_data = isinstance(value, str | bytes | numbers.Number | list | tuple | Mapping | None)
        if not is_data:
            return value
        remedy = f" A package adds its own through the entry-point group {group}."
        return choose(value, installed(group), f"an installed {what}", remedy)

    return read


def _offer(group: str) -> Callable[[dict[str, Any]], None]:
    return lambda schema: schema.update(enum=installed(group))


def _is_absent(value: object) -> bool:
    """People who write Python type ``None`` in YAML too, where it is plain text."""
    return value is None or (isinstance(value, str) and fold(value) in ("none", "null"))


def _read_budget(value: object) -> Budget | None:
    return None if _is_absent(value) else parse_budget(value)


def _read_folder(value: object) -> object:
    if _is_absent(value):
        return None
    if isinstance(value, str) and (not value.strip() or "\0" in value):
        raise ValueError(f"{value!r} is not a path. Name a folder, or leave the key out.")
    if isinstance(value, str) and value.startswith("~"):
        try:
            return Path(value).expanduser()
        except RuntimeError:
            raise ValueError(f"{value!r} names no home folder. Write the path in full.") from None
    return value


def _refuse_flag(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"{str(value).lower()} must be a number, such as 1.5.")
    return value


def _read_names(value: object) -> object:
    if isinstance(value, str):
        return (value,)
    if isinstance(value, Mapping):
        raise ValueError(f"{reprlib.repr(value)} must be a list of names.")
    return () if value is None else value


_AS_NAME = PlainSerializer(
    lambda stage: stage if isinstance(stage, str) else repr(stage), when_used="json"
)
_TEXT = WithJsonSchema({"type": "string"})

# A stage is a registered name or, from Python, the object itself.
Policy = Annotated[
    Any,
    PlainValidator(_stage("tightfit.policies", "policy")),
    _AS_NAME,
    _TEXT,
    Field(json_schema_extra=_offer("tightfit.policies")),
]
Solver = Annotated[
    Any,
    PlainValidator(_stage("tightfit.solvers", "solver")),
    _AS_NAME,
    _TEXT,
    Field(json_schema_extra=_offer("tightfit.solvers")),
]
Compiler = Annotated[
    Any,
    PlainValidator(_stage("tightfit.compilers", "compiler")),
    _AS_NAME,
    _TEXT,
    Field(json_schema_extra=_offer("tightfit.compilers")),
]
CostModel = Annotated[
    Literal["roofline", "flops", "profile"],
    BeforeValidator(lambda name: choose(name, ("roofline", "flops", "profile"), "a cost model")),
]
Regather = Annotated[
    Literal["auto", "always", "never"],
    BeforeValidator(lambda name: choose(name, ("auto", "always", "never"), "a regather mode")),
]
Offload = Annotated[
    Literal["never", "auto"],
    BeforeValidator(lambda name: choose(name, ("never", "auto"), "an offload mode")),
]
RuntimeKind = Annotated[
    Literal["direct", "graph_tree"],
    BeforeValidator(lambda name: choose(name, ("direct", "graph_tree"), "a runtime")),
]
OptionalBudget = Annotated[
    Budget | None,
    PlainValidator(_read_budget),
    PlainSerializer(lambda budget: None if budget is None else str(budget)),
    WithJsonSchema({"type": ["string", "number", "null"]}),
]
OptionalTotal = Annotated[
    Budget | None,
    PlainValidator(lambda value: None if _is_absent(value) else parse_total(value)),
    PlainSerializer(lambda total: None if total is None else str(total)),
    WithJsonSchema({"type": ["string", "number", "null"]}),
]
Size = Annotated[
    int,
    PlainValidator(parse_size),
    PlainSerializer(spell_size),
    WithJsonSchema({"type": ["string", "number"]}),
]
OptionalSize = Annotated[
    int | None,
    PlainValidator(lambda value: None if _is_absent(value) else parse_size(value)),
    PlainSerializer(lambda size: None if size is None else spell_size(size)),
    WithJsonSchema({"type": ["string", "number", "null"]}),
]
OptionalFolder = Annotated[Path | None, BeforeValidator(_read_folder)]
Number = Annotated[float, Field(allow_inf_nan=False)]
Names = Annotated[tuple[str, ...], BeforeValidator(_read_names)]
Options = Annotated[dict[str, Any], BeforeValidator(lambda value: {} if value is None else value)]
NOT_A_FLAG = BeforeValidator(_refuse_flag)
