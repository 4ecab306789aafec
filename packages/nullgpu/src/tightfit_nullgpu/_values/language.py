"""Adds what Triton's interpreter lacks: bfloat16 arithmetic, libdevice, and quick reductions."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language import core  # noqa: F401  `_patch_lang` looks for both in these globals.
from triton.language.extra import libdevice
from triton.runtime import interpreter

Handle = interpreter.TensorHandle
BUILDER = interpreter.interpreter_builder
_LIKE_TORCHS = (
    "acos asin atan atan2 ceil cos cosh erf erfc erfinv exp exp2 expm1 floor fmod isinf isnan "
    "lgamma log log10 log1p log2 pow rsqrt signbit sin sinh sqrt tan tanh trunc"
)
_LIBDEVICE: dict[str, Any] = {name: getattr(torch, name) for name in _LIKE_TORCHS.split()} | {
    "nearbyint": torch.round,
    "fast_expf": torch.exp,
    "fast_dividef": torch.div,
    "mul_rn": torch.mul,
    "div_rn": torch.div,
}


_REDUCTIONS: dict[str, Any] = {
    "_sum_combine": np.add,
    "_elementwise_max": np.fmax,
    "_elementwise_min": np.fmin,
}
"""NumPy's equals of the functions with which `tl.sum`, `tl.max` and `tl.min` combine."""


def argument(value: Any) -> Any:
    """Returns a launch's argument as the kernel sees it. A tensor becomes its address."""
    if isinstance(value, float):  # The interpreter would leave it a number with no `dtype`.
        return _tensor(np.array([value], np.float32), tl.float32, [])
    return interpreter._implicit_cvt(value)


@contextmanager
def interpreting() -> Iterator[Any]:
    """A context in which `triton.language` is interpreted. Leaving it undoes the patches."""
    scope = interpreter._patch_lang(argument)
    # Triton 3.6's own calls `int` on an array, which NumPy 2.4 refuses.
    scope.set_attr(tl.tensor, "__index__", lambda self: int(self.handle.data.item()))
    try:
        with np.errstate(all="ignore"):
            yield scope
    finally:
        scope.restore()


def install() -> None:
    triton.JITFunction.__call__ = lambda self, *args, **kwargs: _plain(self.fn)(*args, **kwargs)
    for name, function in _LIBDEVICE.items():
        setattr(libdevice, name, wraps(getattr(libdevice, name))(_elementwise(function)))
    builder, cast = type(BUILDER), BUILDER.cast_impl
    for name in "binary_op", "unary_op", "create_dot", "create_fma", "create_clampf":
        setattr(builder, name, _in_float32(getattr(builder, name)))
    builder.get_bf16 = lambda self, value: _rounded(self.get_fp32(value))
    builder.cast_impl = lambda _, value, wanted: (
        _rounded(cast(_widened(value), tl.float32))
        if wanted.scalar == tl.bfloat16
        else cast(_widened(value), wanted)
    )
    convert = builder.create_fp_to_fp
    builder.create_fp_to_fp = lambda self, value, wanted, mode: (
        self.cast_impl(value, wanted)
        if tl.bfloat16 in (value.dtype.scalar, wanted.scalar)
        else convert(self, value, wanted, mode)
    )
    atomic = builder.create_atomic_rmw
    builder.create_atomic_rmw = lambda self, op, at, value, mask, *rest: (
        _add_atomically(at, value, mask)
        if _is_bfloat16(value)  # Triton has no other atomic for it.
        else atomic(self, op, *map(_dense, (at, value, mask)), *rest)
    )
    interpreter.ReduceOps.apply_impl = _reduce


@cache
def _plain(function: Any) -> Any:
    return interpreter.InterpretedFunction(function).rewrite()


def _is_bfloat16(value: Any) -> bool:
    return isinstance(value, Handle) and value.dtype.scalar == tl.bfloat16


def _widened(value: Any) -> Any:
    """Converts a bfloat16, which the interpreter stores as a float32's upper bits, to float32."""
    if not (_is_bfloat16(value) and value.data.dtype == np.uint16):
        return value
    return Handle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _rounded(value: Any) -> Any:
    return Handle(torch.tensor(value.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)


def _in_float32(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(self: Any, *args: Any) -> Any:
        made = method(self, *map(_widened, args))
        last = [each for each in args if isinstance(each, Handle)][-1]
        return _rounded(made) if _is_bfloat16(last) and made.data.dtype == np.float32 else made

    return call


def _dense(value: Any) -> Any:
    """Returns a dense copy. The interpreter's atomics ignore strides, and would overrun."""
    return Handle(value.data.copy(), value.dtype)


def _add_atomically(at: Any, value: Any, mask: Any) -> Any:
    """Adds bfloat16 values as floats, not as the interpreter's integers. Returns the old values."""
    memory = interpreter._interpreter

    def load(addresses: Any, is_read: Any) -> Any:
        zeros = np.zeros(addresses.shape, np.uint16)
        return Handle(memory.load(addresses, is_read, zeros, zeros.dtype), tl.bfloat16)

    before = load(at.data.copy(), mask.data.copy())
    addresses, places = np.unique(at.data[mask.data], return_inverse=True)
    every = np.ones(addresses.shape, bool)
    sums = _widened(load(addresses, every))
    np.add.at(sums.data, places, _widened(value).data[mask.data])
    memory.store(addresses, _rounded(sums).data, every)
    return before


def _elementwise(function: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    def call(*args: Any, **_: Any) -> Any:
        given = [interpreter.interpreter_semantic.to_tensor(each) for each in args]
        made = function(*(torch.tensor(_widened(each.handle).data) for each in given)).numpy()
        dtype = tl.int1 if made.dtype == bool else tl.float64 if made.itemsize == 8 else tl.float32
        sides = np.broadcast_shapes(*map(_sides, given))
        return _tensor(made.astype(interpreter._get_np_dtype(dtype)), dtype, sides)

    return call


def _reduce(self: Any, values: Any) -> list[Any]:
    """Combines whole halves of a block, where the interpreter would take one element at a time."""
    whole, first = _sides(values[0]), values[0]
    if self.axis is None:
        count, axis, kept = math.prod(whole), 0, [1] * len(whole)
        values = [_reshaped(each, [count]) for each in values]
    else:
        axis = self.axis % len(whole)
        kept = [*whole[:axis], 1, *whole[axis + 1 :]]
    sides = _sides(values[0])
    if first.dtype != tl.bfloat16 and (known := _REDUCTIONS.get(self.combine_fn.__name__)):
        data, sides[axis] = values[0].handle.data, 1
        values = [_tensor(known.reduce(data, axis, data.dtype, keepdims=True), first.dtype, sides)]
    while sides[axis] > 1:
        sides[axis] //= 2
        halves = [(np.split(each.handle.data, 2, axis), each.dtype) for each in values]
        parts = (_tensor(both[half], dtype, sides) for half in (0, 1) for both, dtype in halves)
        combined = self.combine_fn(*parts)
        values = combined if isinstance(combined, tuple) else (combined,)
    del sides[axis]
    return [_reshaped(each, kept if self.keep_dims else sides) for each in values]


def _sides(value: Any) -> list[int]:
    return [int(side) for side in value.shape]


def _tensor(data: Any, dtype: Any, sides: Sequence[int]) -> Any:
    """Returns a Triton tensor. `data` may have an extra last axis, with a lane for each program."""
    return tl.tensor(Handle(data, dtype), tl.block_type(dtype, [*sides]) if sides else dtype)


def _reshaped(value: Any, sides: Sequence[int]) -> Any:
    data = value.handle.data
    lanes = [-1] if data.ndim > len(value.shape) or not sides else []
    return _tensor(data.reshape([*sides, *lanes]), value.dtype, sides)
