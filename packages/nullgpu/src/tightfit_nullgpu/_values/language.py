"""Adds what Triton's interpreter lacks: bfloat16 arithmetic, libdevice, and quick reductions."""

from collections.abc import Callable, Iterator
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
_BUILDER = interpreter.interpreter_builder
_LIKE_TORCHS = (
    "acos asin atan atan2 ceil cos cosh erf erfc erfinv exp exp2 expm1 floor fmod isinf isnan "
    "lgamma log log10 log1p log2 pow rsqrt signbit sin sinh sqrt tan tanh trunc"
)
_LIBDEVICE = {name: getattr(torch, name) for name in _LIKE_TORCHS.split()} | {
    "nearbyint": torch.round,
    "fast_expf": torch.exp,
    "fast_dividef": torch.div,
    "mul_rn": torch.mul,
    "div_rn": torch.div,
}


def argument(value: Any) -> Any:
    """A launch's argument as the kernel sees it. A tensor becomes its address."""
    return interpreter._implicit_cvt(value)


@contextmanager
def interpreting() -> Iterator[Any]:
    """A context in which `triton.language` computes. It gives what holds the place in the grid."""
    scope = interpreter._patch_lang(argument)
    # Triton 3.6's own calls `int` on an array, which NumPy 2.4 refuses.
    scope.set_attr(tl.tensor, "__index__", lambda self: int(self.handle.data.item()))
    try:
        yield _BUILDER
    finally:
        scope.restore()


def install() -> None:
    triton.JITFunction.__call__ = lambda self, *args, **kwargs: _plain(self.fn)(*args, **kwargs)
    for name, function in _LIBDEVICE.items():
        setattr(libdevice, name, wraps(getattr(libdevice, name))(_elementwise(function)))
    builder, cast = type(_BUILDER), _BUILDER.cast_impl
    for name in "binary_op", "unary_op", "create_dot", "create_fma", "create_clampf":
        setattr(builder, name, _in_float32(getattr(builder, name)))
    builder.get_bf16 = lambda self, value: _rounded(self.get_fp32(value))
    builder.cast_impl = lambda _, value, wanted: (
        _rounded(cast(_widened(value), tl.float32))
        if wanted.scalar == tl.bfloat16
        else cast(_widened(value), wanted)
    )
    convert, reduce = builder.create_fp_to_fp, interpreter.ReduceOps.apply_impl
    builder.create_fp_to_fp = lambda self, value, wanted, mode: (
        self.cast_impl(value, wanted)
        if tl.bfloat16 in (value.dtype.scalar, wanted.scalar)
        else convert(self, value, wanted, mode)
    )
    interpreter.ReduceOps.generic_reduce = _reduce_by_halves
    interpreter.ReduceOps.apply_impl = lambda self, inputs: (
        _reduce_by_halves if inputs[0].dtype == tl.bfloat16 else reduce
    )(self, inputs)


@cache
def _plain(function: Any) -> Any:
    return interpreter.InterpretedFunction(function).rewrite()


def _is_bfloat16(value: Any) -> bool:
    return isinstance(value, Handle) and value.dtype.scalar == tl.bfloat16


def _widened(value: Any) -> Any:
    """The interpreter keeps a bfloat16 as its bits: the upper half of a float32's."""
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


def _elementwise(function: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    def call(*args: Any, **_: Any) -> Any:
        given = [interpreter.interpreter_semantic.to_tensor(each) for each in args]
        like = max(given, key=lambda each: each.handle.data.size)
        made = function(*(torch.tensor(_widened(each.handle).data) for each in given)).numpy()
        dtype = tl.int1 if made.dtype == bool else tl.float64 if made.itemsize == 8 else tl.float32
        kind = tl.block_type(dtype, list(made.shape)) if like.shape else dtype
        return tl.tensor(Handle(made.astype(interpreter._get_np_dtype(dtype)), dtype), kind)

    return call


def _reduce_by_halves(self: Any, inputs: Any) -> list[Any]:
    """Combines whole halves of a block, where the interpreter would take one element at a time."""
    rank = inputs[0].handle.data.ndim
    values, axis = self.unravel(inputs, self.axis)
    while values[0].handle.data.shape[axis] > 1:
        halves = [np.split(each.handle.data, 2, axis) for each in values]
        pairs = [*zip(halves, values, strict=True)]
        parts = [self.to_tensor(both[half], x.dtype) for half in (0, 1) for both, x in pairs]
        combined = self.combine_fn(*parts)
        values = combined if isinstance(combined, tuple) else (combined,)
    made = [each.handle.data.squeeze(axis) for each in values]
    if self.keep_dims:
        made = [
            x.reshape([1] * rank) if self.axis is None else np.expand_dims(x, axis) for x in made
        ]
    return [self.to_tensor(data, like.dtype) for data, like in zip(made, inputs, strict=True)]
