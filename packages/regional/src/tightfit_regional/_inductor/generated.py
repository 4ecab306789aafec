"""Reads the Python that Inductor writes: its kernels, and the statements of its `call` function.

Nothing is passed over. A statement either cannot change what is held, or is given to the reader as
one of the kinds below, if need be as `Unread`.
"""

import ast
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

Generated = tuple[str, Any]
"""The Python source that Inductor wrote for a graph, and the `GraphLowering` that wrote it."""


@dataclass(frozen=True)
class Receive:
    """The inputs get their names."""

    names: tuple[str, ...]


@dataclass(frozen=True)
class Assign:
    name: str
    value: ast.expr


@dataclass(frozen=True)
class Launch:
    """A call whose result is dropped: a kernel, or a library op that is given its destination."""

    call: ast.Call


@dataclass(frozen=True)
class Delete:
    names: tuple[str, ...]


@dataclass(frozen=True)
class Return:
    results: tuple[ast.expr, ...]


@dataclass(frozen=True)
class Unread:
    """A branch, a loop or anything else that may take or free memory."""

    first_line: str


Statement = Receive | Assign | Launch | Delete | Return | Unread


@lru_cache(maxsize=256)
def statements(source: str) -> list[Statement]:
    """Those of `call`, which is a function or a runner's method. Empty if there is none."""
    functions = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef))
    return list(_read(next((each.body for each in functions if each.name == "call"), [])))


def kernel_names(source: str) -> list[str]:
    """A kernel is handed to `async_compile` as text, or defined in place under `triton.jit`."""
    names = []
    for statement in ast.parse(source).body:
        match statement:
            case ast.Assign([ast.Name(name)], value) if callee(value).startswith("async_compile."):
                names.append(name)
            case ast.FunctionDef(name, decorator_list=[_, *_, last]) if "jit" in ast.unparse(last):
                names.append(name)
    return names


def callee(expression: ast.expr) -> str:
    """What it calls, as written. Empty if it is no call."""
    return ast.unparse(expression.func) if isinstance(expression, ast.Call) else ""


def names_in(expression: ast.AST) -> list[str]:
    return [node.id for node in ast.walk(expression) if isinstance(node, ast.Name)]


def _read(body: Iterable[ast.stmt]) -> Iterator[Statement]:
    for statement in body:
        match statement:
            case ast.With(body=inner):
                yield from _read(inner)
            case ast.Assign([ast.Tuple(names)], ast.Name("args")):
                yield Receive(tuple(map(ast.unparse, names)))
            case ast.Assign([ast.Name(name)], value):
                yield Assign(name, value)
            case ast.Expr(ast.Call() as call):
                if not callee(call).startswith("assert_"):
                    yield Launch(call)
            case ast.Delete(targets):
                yield Delete(tuple(map(ast.unparse, targets)))
            case ast.Return(ast.Tuple(results) | ast.List(results)):
                yield Return(tuple(results))
            case ast.If(body=[ast.Raise()], orelse=[]) | ast.Assert() | ast.Pass() | ast.Import():
                pass
            case _:
                yield Unread(ast.unparse(statement).partition("\n")[0])
