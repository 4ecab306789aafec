"""Reads what a compiled region holds, kernel by kernel, from the Python that Inductor wrote.

The statements that make, rename and delete buffers are run on fake tensors, and kernel launches
are skipped. This sees buffer reuse and kernel grouping exactly, and works after a cache hit.
"""

import ast
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tightfit_regional import _torch
from tightfit_regional._inductor import generated as code
from tightfit_regional._nodes import SCALARS, leaves

_TRACKED = re.compile(r"(buf|arg|input_|workspace_|[su]\d|ps\d)\w*")
_UNKNOWN_SIZE = 1024
"""For a size that the data decides: what the planner assumes too."""

Call = tuple[str, int]
"""A library op that allocates its own results, and their bytes."""


@dataclass(frozen=True)
class Moment:
    allocated: int
    inputs: frozenset[int]
    """The positions of the inputs that have not been released yet."""
    call: Call | None


class _UnreadableError(Exception):
    pass


def footprint(source: str, inputs: Sequence[Any]) -> list[Moment] | None:
    """A moment after each allocation, and one for the return. None if the code cannot be read."""
    layouts = [_layout(value) for value in inputs]
    with _torch.new_fake_mode():
        values = [make() for make in layouts]
        try:
            return list(_Reader(values).read(code.statements(source))) or None
        except _UnreadableError:
            return None


def example(size: Any) -> Any:
    """The number that a size was traced at."""
    if not isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool):
        return size
    if size.node.hint is not None:
        return size.node.hint
    expression = size.node.expr
    known = _torch.symbol_hints(size.node.shape_env)
    values = {symbol: known.get(symbol, _UNKNOWN_SIZE) for symbol in expression.free_symbols}
    return size.node.pytype(expression.xreplace(values))


def storage_bytes(tensor: torch.Tensor) -> int:
    return int(example(tensor.untyped_storage().nbytes())) if tensor.layout == torch.strided else 0


class _Reader:
    def __init__(self, inputs: list[Any]) -> None:
        self._positions = {
            _torch.storage_id(value): position
            for position, value in enumerate(inputs)
            if isinstance(value, torch.Tensor)
        }
        self._inputs = inputs  # keeps their storages, and so their ids, in use
        self._names: dict[str, Any] = {}
        self._globals = {
            "torch": torch,
            "aten": torch.ops.aten,
            "math": math,
            "inf": math.inf,
            "nan": math.nan,
            "device": torch.device,
            "extern_kernels": _torch.extern_kernels(),
            "reinterpret_tensor": lambda base, size, stride, _=0: base.as_strided(size, stride, 0),
            "copy_misaligned": lambda tensor: tensor,
            "copy_if_misaligned": lambda tensor: tensor,
            **{f"empty_strided_{kind}": _allocator(kind) for kind in ("cpu", "cuda", "xpu")},
        }

    def read(self, body: Sequence[code.Statement]) -> Iterator[Moment]:
        for statement in body:
            match statement:
                case code.Receive(names):
                    self._names.update(zip(names, self._inputs, strict=True))
                case code.Assign(name, value) if _TRACKED.fullmatch(name):
                    before = self._moment().allocated
                    self._names[name] = self._evaluate(value)
                    if (made := self._moment().allocated - before) > 0:
                        yield self._moment((_op_name(value), made))
                case code.Delete(names):
                    self._names = {k: v for k, v in self._names.items() if k not in names}
                case code.Return(results):
                    kept = {name for result in results for name in code.names_in(result)}
                    self._names = {k: v for k, v in self._names.items() if k in kept}
                    yield self._moment()
                case code.Unread():
                    raise _UnreadableError

    def _evaluate(self, value: ast.expr) -> Any:
        try:
            return eval(ast.unparse(value), self._globals, self._names)
        except Exception:  # a subgraph, a memory pool, or a value that only real data has
            raise _UnreadableError from None

    def _moment(self, call: Call | None = None) -> Moment:
        held = (leaf for leaf in leaves([*self._names.values()]) if isinstance(leaf, torch.Tensor))
        storages = {_torch.storage_id(tensor): tensor for tensor in held}
        return Moment(
            sum(storage_bytes(t) for key, t in storages.items() if key not in self._positions),
            frozenset(self._positions[key] for key in storages if key in self._positions),
            call,
        )


def _layout(value: Any) -> Any:
    if isinstance(value, SCALARS):
        number = example(value)
        return lambda: number
    shape, stride = ([example(n) for n in sizes] for sizes in (value.shape, value.stride()))
    dtype, device = value.dtype, value.device
    return lambda: torch.empty_strided(shape, stride, dtype=dtype, device=device)


def _allocator(device: str) -> Any:
    return lambda size, stride, dtype: torch.empty_strided(size, stride, dtype=dtype, device=device)


def _op_name(expression: ast.expr) -> str:
    """`sort` for both `extern_kernels.sort` and `torch.ops.aten.sort.default`."""
    parts = code.callee(expression).split(".")
    return parts[-2] if parts[0] in ("torch", "aten") and len(parts) > 2 else parts[-1]
