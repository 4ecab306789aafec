"""Finds the modules that a function may call, from the names in its code. It runs none of it."""

import dis
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch import nn

_DEPTH = 3
"""How many calls deep the search goes."""
_NAMES = "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST", "LOAD_NAME"
_ATTRIBUTES = "LOAD_ATTR", "LOAD_METHOD"
_Path = tuple[str, tuple[tuple[bool, Any], ...]]
"""A variable's name, and the steps from it: an attribute after False, or a key after True."""


def modules_of(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, nn.Module]:
    """Returns the modules that a call names or is given, by their names in its code."""
    if isinstance(function, nn.Module):
        return {"": function}
    found: dict[nn.Module, str] = {}
    for name, value in named_by(function, args, kwargs):
        if isinstance(owner := getattr(value, "__self__", None), nn.Module):
            method = getattr(value, "__name__", "")
            value = (
                owner
                if method in ("forward", "__call__") or not hasattr(nn.Module, method)
                else None
            )
            name = name.rpartition(".")[0]
        if isinstance(value, nn.Module):
            found.setdefault(value, name)
    return {
        name if list(found.values()).count(name) == 1 else f"{name}{i}": module
        for i, (module, name) in enumerate(found.items())
    }


def named_by(
    function: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    depth: int = _DEPTH,
) -> Iterator[tuple[str, Any]]:
    """Yields the objects that a function's code names, and those of the functions among them."""
    kwargs = kwargs or {}
    if isinstance(function, partial):
        yield "function", function.func
        given = function.keywords | dict(kwargs)
        yield from named_by(function.func, (*function.args, *args), given, depth)
    elif isinstance(function, MethodType):
        yield "self.method", function
        yield from named_by(function.__func__, (function.__self__, *args), kwargs, depth)
    elif isinstance(function, FunctionType) and not _is_torchs(function):
        scope = _scope(function, args, kwargs)
        for variable, steps in _paths(function.__code__):
            name, value = _follow(
                variable, scope.get(variable, function.__globals__.get(variable)), steps
            )
            yield name, value
            is_modules = isinstance(getattr(value, "__self__", value), nn.Module)
            if depth and isinstance(value, FunctionType | MethodType | partial) and not is_modules:
                yield from named_by(value, depth=depth - 1)
    elif isinstance(function, FunctionType) and hasattr(function, "__wrapped__"):
        yield from named_by(function.__wrapped__, args, kwargs, depth)
    elif isinstance(call := inspect.getattr_static(function, "__call__", None), FunctionType):
        yield from named_by(call, (function, *args), kwargs, depth)


def _is_torchs(function: FunctionType) -> bool:
    return str(function.__globals__.get("__name__")).partition(".")[0] == "torch"


def _scope(
    function: FunctionType, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    code = function.__code__
    names = code.co_varnames[: code.co_argcount]
    scope = dict(zip(reversed(names), reversed(function.__defaults__ or ()), strict=False))
    scope |= {**(function.__kwdefaults__ or {}), **dict(zip(names, args, strict=False)), **kwargs}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has no value yet.
            scope[name] = cell.cell_contents
    return scope


def _follow(name: str, value: Any, steps: Sequence[tuple[bool, Any]]) -> tuple[str, Any]:
    """Returns the end of a path. It reads only what is stored, and runs no property."""
    for is_key, step in steps:
        if is_key and isinstance(
            value, list | tuple | dict | nn.ModuleList | nn.ModuleDict | nn.Sequential
        ):
            try:
                value = value[step] if not isinstance(value, dict) else dict.get(value, step)
            except (IndexError, KeyError, TypeError):
                return name, None
        elif is_key:
            return name, None
        elif isinstance(value, nn.Module) and step in (children := dict(value.named_children())):
            value = children[step]
        else:
            stored = inspect.getattr_static(value, step, None)
            is_method = isinstance(stored, FunctionType) and step not in getattr(
                value, "__dict__", ()
            )
            value = MethodType(stored, value) if is_method and value is not None else stored
        name = f"{name}.{step}"
    return name, value


@lru_cache(maxsize=256)
def _paths(code: CodeType) -> tuple[_Path, ...]:
    paths: list[tuple[str, list[tuple[bool, Any]]]] = []
    is_open, key = False, list[Any]()
    for op in dis.get_instructions(code):
        if op.opname.startswith(_NAMES) and isinstance(op.argval, str | tuple):
            paths += [
                (name, []) for name in ([op.argval] if isinstance(op.argval, str) else op.argval)
            ]
            is_open, key = True, []
        elif is_open and not key and op.opname in _ATTRIBUTES:
            paths[-1][1].append((False, op.argval))
        elif is_open and not key and op.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            key = [op.argval]
        elif is_open and key and (op.opname == "BINARY_SUBSCR" or op.argrepr == "[]"):
            paths[-1][1].append((True, key.pop()))
        elif op.opname != "EXTENDED_ARG":
            is_open = False
    inner = (path for each in code.co_consts if isinstance(each, CodeType) for path in _paths(each))
    return tuple(dict.fromkeys([*((name, tuple(steps)) for name, steps in paths), *inner]))
