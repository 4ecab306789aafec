"""The CPU's version of each op, with stand-ins for those that only CUDA has."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

aten = torch.ops.aten


def call(op: Any, named: dict[str, Any]) -> Any:
    """Runs `op` on CPU tensors. Where 16-bit operands were widened, so are its results."""
    name = op._schema.name
    if name in _STAND_INS:
        return _written(_STAND_INS[name](**named), named)
    if "out_dtype" in named and name in ("aten::mm", "aten::bmm", "aten::addmm", "aten::baddbmm"):
        plain = {key: value for key, value in named.items() if key not in ("out_dtype", "out")}
        return _written(call(op.overloadpacket.default, plain), named)
    if "half_to_float" in named:
        named = named | {"half_to_float": False}
    if "input_dtype" in named:
        named = named | {"input_dtype": named["grad_output"].dtype}
    arguments = op._schema.arguments
    args = [named[each.name] for each in arguments if not each.kwarg_only]
    kwargs = {each.name: named[each.name] for each in arguments if each.kwarg_only}
    if not torch._C._should_allow_numbers_as_tensors(name.partition("::")[2]):
        args = with_tensors(op, args)
    if torch._C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), "CPU"):
        return op(*args, **kwargs)
    if op not in torch._decomp.decomposition_table:
        raise NotImplementedError(
            f"The null GPU has no values for {op}: torch has no CPU kernel or decomposition for "
            f"it. Add a stand-in to {__name__}."
        )
    return torch._decomp.decomposition_table[op](*args, **kwargs)


def with_tensors(op: Any, args: Sequence[Any]) -> list[Any]:
    """A kernel in Python is handed a number for each tensor that only wraps one."""
    like: Any = next((each for each in args if isinstance(each, torch.Tensor)), None)
    return [
        torch.tensor(given, device="cpu").to(torch.result_type(like, given))
        if isinstance(given, int | float | complex) and str(declared.type) == "Tensor"
        else given
        for given, declared in zip(args, op._schema.arguments, strict=False)
    ]


def _written(made: Any, named: dict[str, Any]) -> Any:
    return made if named.get("out") is None else named["out"].copy_(made)


def _convolution(is_transposed: bool, /, **named: Any) -> Any:
    operands = named["self"], named["weight"], named.get("bias")
    geometry = named["stride"], named["padding"], named["dilation"], is_transposed
    groups = named.get("groups", named["self"].size(1))  # The depthwise kernel takes no count.
    return aten.convolution(*operands, *geometry, named.get("output_padding", [0]), groups)


def _histogram(**named: Any) -> Any:
    """CUDA's also counts integers."""
    return torch.histc(named["self"].double(), named["bins"], named["min"], named["max"])


_STAND_INS: dict[str, Callable[..., Any]] = {
    "aten::cudnn_convolution": lambda **named: _convolution(False, **named),
    "aten::cudnn_convolution_transpose": lambda **named: _convolution(True, **named),
    "aten::_conv_depthwise2d": lambda **named: _convolution(False, **named),
    "aten::histc": _histogram,
}
