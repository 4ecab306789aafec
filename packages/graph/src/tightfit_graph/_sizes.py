"""Sizes: integers, or arithmetic over the graph's symbols that is read without running any code."""

import ast
import math
import operator
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

Size = int | str

_OPERATORS: Mapping[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.And: all,
    ast.Or: any,
}
_FUNCTIONS: Mapping[str, Callable[..., Any]] = {
    "abs": abs,
    "float": float,
    "int": int,
    "max": max,
    "min": min,
    "round": round,
    "math.ceil": math.ceil,
    "math.floor": math.floor,
    "math.log2": math.log2,
    "math.sqrt": math.sqrt,
    "math.trunc": math.trunc,
    "torch.sym_float": float,
    "torch.sym_max": max,
    "torch.sym_min": min,
}


def evaluate(size: Size, symbols: Mapping[str, int]) -> int:
    if isinstance(size, int):
        return size
    try:
        return math.ceil(float(_value(_parse(size), symbols)))
    except KeyError as missing:
        raise ValueError(
            f"The size {size!r} uses {missing}, which is neither plain arithmetic nor one of the "
            f"symbols {sorted(symbols)}. Give a value for every symbol."
        ) from None


@lru_cache(maxsize=4096)
def _parse(size: str) -> ast.expr:
    return ast.parse(size, mode="eval").body


def _value(tree: ast.expr, symbols: Mapping[str, int]) -> Any:
    def of(part: ast.expr) -> Any:
        return _value(part, symbols)

    match tree:
        case ast.Constant(value=int() | float() as number):
            return number
        case ast.Name(id=name):
            return symbols[name]
        case ast.UnaryOp(op=op, operand=operand):
            return _OPERATORS[type(op)](of(operand))
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return _OPERATORS[type(op)](of(left), of(right))
        case ast.BoolOp(op=op, values=values):
            return _OPERATORS[type(op)](map(of, values))
        case ast.IfExp(test, body, orelse):
            return of(body if of(test) else orelse)
        case ast.Call(func=function, args=args):
            return _FUNCTIONS[ast.unparse(function)](*map(of, args))
    raise KeyError(ast.unparse(tree))
