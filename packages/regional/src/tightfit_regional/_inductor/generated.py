"""Reads the Python that Inductor writes: its kernels, and the statements of its `call` function.

Only statements that cannot allocate or free memory are skipped. Every other one becomes one of the
classes below, and `Unread` if it is not understood.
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
    """The statement that unpacks the list of inputs into names."""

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
    """Returns the statements of the function or method `call`, or none if there is no such one."""
    functions = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef))
    return list(_read(next((each.body for each in functions if each.name == "call"), [])))


def kernel_names(source: str) -> list[str]:
    """Returns the names of the kernels: those given to `async_compile`, and `triton.jit` ones."""
    names = []
    for statement in ast.parse(source).body:
        match statement:
            case ast.Assign([ast.Name(name)], value) if callee(value).startswith("async_compile."):
                names.append(name)
            case ast.FunctionDef(name, decorator_list=[_, *_, last]) if "jit" in ast.unparse(last):
                names.append(name)
    return names


def callee(expression: ast.expr) -> str:
    """Returns the source text of the function that `expression` calls, or "" if it is no call."""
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
