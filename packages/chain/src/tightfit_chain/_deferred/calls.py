"""What a call of a torch function is: a query, a write, or an op that may be run later."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, cast

import torch

from tightfit_graph import unread

QUERIES = frozenset(
    [
        ".shape",
        ".dtype",
        ".device",
        ".ndim",
        ".layout",
        ".requires_grad",
        ".itemsize",
        ".nbytes",
        ".is_cuda",
        ".is_cpu",
        ".is_meta",
        ".is_mps",
        ".is_xpu",
        ".is_sparse",
        ".is_nested",
        ".is_quantized",
        "size",
        "dim",
        "ndimension",
        "numel",
        "nelement",
        "stride",
        "is_contiguous",
        "is_floating_point",
        "is_complex",
        "element_size",
        "get_device",
        "__len__",
    ]
)
"""The calls that need no values. A property's name starts with a dot."""
_HANDING_OUT = "requires_grad_", "data_ptr"
_KEEPING_STATISTICS = "batch_norm", "instance_norm", "moving_avg"
BACKWARDS = torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad
COMPARISONS = frozenset(
    [
        "eq",
        "ne",
        "lt",
        "le",
        "gt",
        "ge",
        "__eq__",
        "__and__",
        "__or__",
        "__xor__",
        "logical_and",
        "logical_or",
        "bitwise_and",
        "bitwise_or",
    ]
)
MASK_OPS = COMPARISONS | frozenset(
    [
        "__invert__",
        "__rand__",
        "__ror__",
        "__rsub__",
        "logical_not",
        "bitwise_not",
        "where",
        "masked_fill",
        "to",
        "type",
        "float",
        "half",
        "bfloat16",
        "bool",
        "int",
        "long",
        "expand",
        "unsqueeze",
        "contiguous",
        "mul",
        "__rmul__",
        "add",
        "sub",
        "neg",
    ]
)
"""The ops that a deferred mask may go through. Each block runs them again, so all are cheap."""

_WITHOUT_AN_OP = frozenset(
    [
        ".T",
        ".mT",
        "float",
        "half",
        "bfloat16",
        "double",
        "long",
        "int",
        "bool",
        "type",
        "__getitem__",
        "__neg__",
        "__invert__",
        "__eq__",
        "__rand__",
        "__ror__",
        "__radd__",
        "__rsub__",
        "__rmul__",
        "__rdiv__",
        "__rtruediv__",
        "__pow__",
        "__rpow__",
        "__matmul__",
        "__floordiv__",
        "__mod__",
        "unflatten",
    ]
)
"""Functions of tensors that ATen has no op of the same name for."""
_NOT_OPS = frozenset(
    [
        "item",
        "retain_grad",
        "requires_grad_",
        "detach_",
        "record_stream",
        "set_",
        "resize_",
        "resize_as_",
        "copy_",
        "pin_memory",
    ]
)
_OPERATORS = frozenset(
    f"__i{name}__"
    for name in [
        "add",
        "sub",
        "mul",
        "div",
        "truediv",
        "floordiv",
        "mod",
        "pow",
        "and",
        "or",
        "xor",
        "lshift",
        "rshift",
    ]
)
_CONSTANTS = int, bool, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format


def name_of(func: Any) -> str:
    name: str = getattr(func, "__name__", "")
    return f".{func.__self__.__name__}" if name == "__get__" else name


@lru_cache(maxsize=1024)
def target_of(func: Any) -> str | Callable[..., Any] | None:
    """Returns how a program names the function, or None unless it is one of torch's pure ops."""
    name = name_of(func)
    is_known = name in _WITHOUT_AN_OP or (name.isidentifier() and hasattr(torch.ops.aten, name))
    if func is unread or getattr(torch.nn.functional, name, None) is func:
        return cast(Callable[..., Any], func)
    if not is_known or name in _NOT_OPS:
        return None
    if name.startswith(".") or getattr(torch.Tensor, name, None) is func:
        return name
    if name == "pow" and func is torch.Tensor.__pow__:
        return name
    homes = torch, torch.linalg, torch.special
    return func if any(getattr(home, name, None) is func for home in homes) else None


def is_foreign(func: Any) -> bool:
    """True for a custom op, or another library's function."""
    home = getattr(func, "namespace", None) or getattr(func, "__module__", None) or "torch"
    return not str(home).startswith(("torch", "aten", "tightfit")) or str(home).startswith(
        "torch._ops."
    )


def may_change(func: Any) -> bool:
    """True if an op that has read one of the call's tensors might give another result after it."""
    name = name_of(func)
    return name in _HANDING_OUT or any(x in name for x in _KEEPING_STATISTICS) or is_foreign(func)


def written_by(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    """Returns the tensors that a call changes, or hands out in a form whose changes are unseen."""
    name = name_of(func)
    if "c10d" in str(getattr(func, "namespace", None) or getattr(func, "__module__", "")):
        return list(tensors_in([args, list(kwargs.values())]))  # A collective leaves no version.
    is_in_place = name.endswith("_") and not name.endswith("__") and name not in _HANDING_OUT
    is_unseen = name in ("__setitem__", "__set__", ".data", "numpy")
    if is_in_place or is_unseen or name in _OPERATORS or kwargs.get("inplace"):
        return list(tensors_in(args[:1]))
    return list(tensors_in([kwargs.get("out")]))


def tensors_in(values: Any) -> Iterator[torch.Tensor]:
    for each in values:
        if isinstance(each, torch.Tensor):
            yield each
        elif isinstance(each, tuple | list):
            yield from tensors_in(each)


def are_plain(values: Any) -> bool:
    """True if the arguments are only tensors, constants, and tuples, lists and slices of those."""
    return all(
        are_plain((x.start, x.stop, x.step)) and not list(tensors_in((x.start, x.stop, x.step)))
        if isinstance(x, slice)
        else are_plain(x)
        if type(x) in (tuple, list, torch.Size)
        else isinstance(x, torch.Tensor | float) or type(x) in _CONSTANTS
        for x in values
    )


def widens(name: str, args: Sequence[Any]) -> bool:
    """True for a matrix product that at least doubles the width of its rows, as a head does."""
    weight = args[-1 if name == "addmm" else 1] if len(args) > 1 else None
    if not isinstance(weight, torch.Tensor) or name not in ("linear", "matmul", "mm", "addmm"):
        return False
    sides = weight.shape[::-1] if name == "linear" else weight.shape
    return len(sides) == 2 and sides[1] >= 2 * sides[0]


def squares(name: str, tensors: Sequence[torch.Tensor]) -> bool:
    """True for a comparison of a column with a row, which is how a mask begins."""
    if name not in COMPARISONS or len(tensors) != 2:
        return False
    sides = sorted(tuple(side > 1 for side in (1, 1, *each.shape)[-2:]) for each in tensors)
    return sides == [(False, True), (True, False)]
