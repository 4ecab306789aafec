"""The kinds of value that a spec holds: how each is read, written and shown in the JSON Schema."""

import numbers
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    BeforeValidator,
    Field,
    GetPydanticSchema,
    PlainSerializer,
    PlainValidator,
    WithJsonSchema,
)
from pydantic_core import CoreSchema, core_schema

from tightfit._budget import parse_budget, parse_size, parse_total
from tightfit._spec.errors import choose, fold
from tightfit_step import Budget, spell_size


@dataclass(frozen=True)
class _Stage:
    """Marks a value as a name in an entry-point group or, from Python, the stage object itself."""

    group: str
    what: str

    def __get_pydantic_core_schema__(self, *_: object) -> CoreSchema:
        as_name = core_schema.plain_serializer_function_ser_schema(
            lambda stage: stage if isinstance(stage, str) else repr(stage), when_used="json"
        )
        return core_schema.no_info_plain_validator_function(self._read, serialization=as_name)

    def __get_pydantic_json_schema__(self, *_: object) -> dict[str, object]:
        return {"type": "string", "enum": self._installed()}

    def _installed(self) -> list[str]:
        return sorted(entry_points(group=self.group).names)

    def _read(self, value: object) -> object:
        if not isinstance(value, str | bytes | numbers.Number | list | tuple | Mapping | None):
            return value
        remedy = f" A package adds its own through the entry-point group {self.group}."
        return choose(value, self._installed(), f"an installed {self.what}", remedy)


def _one_of(what: str) -> GetPydanticSchema:
    """Marks a `Literal` whose choices may be written in any case, with hyphens or underscores."""
    return GetPydanticSchema(
        lambda literal, handler: core_schema.no_info_before_validator_function(
            lambda name: choose(name, get_args(literal), what), handler(literal)
        )
    )


def _is_absent(value: object) -> bool:
    """True for null, and for the text ``None``, which Python users also write in YAML."""
    return value is None or (isinstance(value, str) and fold(value) in ("none", "null"))


def _optional(parse: Callable[[object], object]) -> PlainValidator:
    return PlainValidator(lambda value: None if _is_absent(value) else parse(value))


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


def _read_blocks(value: object) -> object:
    """Returns a mode, or patterns. One word is a mode, unless it has a dot or a wildcard."""
    if value is None or isinstance(value, bool):  # YAML reads `off` and `no` as false.
        return "never" if value is False else "auto"
    if isinstance(value, str) and not set(value) & set(".*?["):
        remedy = " Or give module patterns, such as ['*.layers.*']."
        return choose(value, ("auto", "never"), "a way to find blocks", remedy)
    names = _read_names(value)
    if not (isinstance(names, list | tuple) and names and all(type(x) is str for x in names)):
        raise ValueError(
            f"{reprlib.repr(value)} must be auto, never, or a list of module patterns such as "
            "['*.layers.*']."
        )
    return tuple(names)


_AS_TEXT = PlainSerializer(lambda limit: None if limit is None else str(limit))
_AS_SIZE = PlainSerializer(spell_size, when_used="unless-none")
_SCALAR = WithJsonSchema({"type": ["string", "number"]})
_SCALAR_OR_NULL = WithJsonSchema({"type": ["string", "number", "null"]})

Policy = Annotated[Any, _Stage("tightfit.policies", "policy")]
Solver = Annotated[Any, _Stage("tightfit.solvers", "solver")]
Compiler = Annotated[Any, _Stage("tightfit.compilers", "compiler")]
CostModel = Annotated[Literal["roofline", "flops", "profile"], _one_of("a cost model")]
Regather = Annotated[Literal["auto", "always", "never"], _one_of("a regather mode")]
Offload = Annotated[Literal["never", "auto"], _one_of("an offload mode")]
RuntimeKind = Annotated[Literal["direct", "graph_tree"], _one_of("a runtime")]
OptionalBudget = Annotated[Budget | None, _optional(parse_budget), _AS_TEXT, _SCALAR_OR_NULL]
OptionalTotal = Annotated[Budget | None, _optional(parse_total), _AS_TEXT, _SCALAR_OR_NULL]
Size = Annotated[int, PlainValidator(parse_size), _AS_SIZE, _SCALAR]
OptionalSize = Annotated[int | None, _optional(parse_size), _AS_SIZE, _SCALAR_OR_NULL]
OptionalFolder = Annotated[Path | None, BeforeValidator(_read_folder)]
Number = Annotated[float, Field(allow_inf_nan=False)]
Names = Annotated[tuple[str, ...], BeforeValidator(_read_names)]
Blocks = Annotated[Literal["auto", "never"] | tuple[str, ...], BeforeValidator(_read_blocks)]
Options = Annotated[dict[str, Any], BeforeValidator(lambda value: {} if value is None else value)]
NOT_A_FLAG = BeforeValidator(_refuse_flag)
