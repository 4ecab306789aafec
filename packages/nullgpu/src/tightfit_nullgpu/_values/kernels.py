"""Wraps the CUDA kernel of each op in a library, so that the CPU's kernel fills in its results."""

import re
import threading
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._compile import _disable_dynamo
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tightfit_nullgpu._values import attention, device, twins

_LEFT_ALONE = re.compile(
    r"aten::(empty.*|resize.*|set_|as_strided.*|view.*|_reshape_alias|unfold|record_stream"
    r"|is_set_to|_local_scalar_dense|_pin_memory|is_pinned|_efficientzerotensor|_fused_sdp_choice"
    r"|_scaled_dot_product_.*)"
)
"""Ops that need no emulation: they compute nothing, or only call other wrapped ops."""
_ONLY_ON_CPU = re.compile(
    r"aten::((nonzero|masked_select|_?unique.*|bincount|equal|repeat_interleave|isin)(\..*)?"
    r"|(pow|searchsorted|bucketize)\.Scalar.*)"
)
"""Ops that skip the real kernel. The first group's host code reads what a kernel has just written.
The second puts a scalar on the GPU in a form that torch cannot pass to a Python kernel."""
_SUMMED_IN_FLOAT32 = re.compile(r"aten::.*(mm|mv|dot|_norm|conv|softmax|nll_loss).*")
"""Ops emulated in float32: CUDA widens their 16-bit operands, and the CPU may round or refuse."""
_LIBRARIES: list[torch.library.Library] = []
"""Keeps the libraries alive, since a registration lasts only as long as its library."""
_inside = threading.local()


def wrap(namespace: str) -> None:
    _LIBRARIES.append(library := torch.library.Library(namespace, "IMPL"))
    # `copy_` is registered for all devices at once, and calls CUDA's kernel directly.
    names = [*torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"), "aten::copy_"]
    with warnings.catch_warnings(action="ignore"):
        for full in (each for each in names if each.startswith(f"{namespace}::")):
            name, _, overload = full.partition(".")
            if not _LEFT_ALONE.fullmatch(name):
                packet = getattr(getattr(torch.ops, namespace), name.partition("::")[2])
                op = getattr(packet, overload or "default")
                kernel = _wrapped(op, torch.library.get_kernel(op, "CUDA"))
                library.impl(op, kernel, "CUDA", with_keyset=True, allow_override=True)


def _wrapped(op: Any, real: Any) -> Callable[..., Any]:
    is_only_on_cpu = _ONLY_ON_CPU.fullmatch(op.name())

    @_disable_dynamo  # Or Dynamo would trace it, in the code between two graphs.
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if is_only_on_cpu:
            return _only_on_cpu(op, args, kwargs)
        run = partial(real.call_boxed, keys, *twins.with_tensors(op, args), **kwargs)
        if getattr(_inside, "is_so", False):  # The outer kernel's emulation covers this one.
            return run()
        named = _named(op, args, kwargs)
        state = _random_state(op, named)
        _inside.is_so = True
        try:
            with device.muted():
                results = run()
        finally:
            _inside.is_so = False
        device.launch(partial(_fill, op, state), named, results)
        return results

    return kernel


def _named(op: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    named = {each.name: each.default_value for each in op._schema.arguments}
    return named | dict(zip(named, args, strict=False)) | dict(kwargs)


def _random_state(op: Any, named: dict[str, Any]) -> Callable[[], tuple[int, int]] | None:
    if torch.Tag.nondeterministic_seeded not in op.tags or named.get("dropout_p") == 0:
        return None
    card = next(x.device for x in tree_leaves(named) if getattr(x, "is_cuda", False))
    return device.random_state(named.get("generator") or torch.cuda.default_generators[card.index])


def _fill(op: Any, state: Any, named: dict[str, Any], results: Any) -> None:
    """Fills in an op's results. It runs on the emulation thread, with CPU tensors."""
    name = op._schema.name
    if name in attention.KERNELS:
        attention.KERNELS[name](results, state and state(), **named)
        return
    given = named
    if _SUMMED_IN_FLOAT32.fullmatch(name):
        named = tree_map_only(torch.Tensor, _widened, named)
    if state:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(hash(state()) % 2**32)
            made = twins.call(op, named | {"generator": None} if "generator" in named else named)
    else:
        made = twins.call(op, named)
    for argument in op._schema.arguments:
        is_declared = argument.alias_info and argument.alias_info.is_write
        is_written = is_declared or argument.name.startswith("running_")
        if is_written and named[argument.name] is not given[argument.name]:
            _store(given[argument.name], named[argument.name])
    if not any(each.alias_info for each in op._schema.returns):
        _store(results, made)


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _store(results: Any, values: Any) -> None:
    for result, value in zip(tree_leaves(results), tree_leaves(values), strict=True):
        if isinstance(result, torch.Tensor) and value is not None and result.numel():
            result.copy_(value.reshape(result.shape))


def _only_on_cpu(op: Any, args: Any, kwargs: Any) -> Any:
    torch.cuda.current_stream().synchronize()  # As the real one does, which a capture forbids.
    out, like = kwargs.pop("out", None), next(x for x in args if getattr(x, "is_cuda", False))
    op = op if out is None else op.overloadpacket
    made = device.compute(lambda args, kwargs: op(*args, **kwargs), args, kwargs)

    def on_card(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        layout = value.shape, value.stride()
        result = like.new_empty_strided(*layout, dtype=value.dtype) if out is None else out
        device.compute(torch.Tensor.copy_, result.resize_(value.shape), value)
        return result

    return tree_map(on_card, made)
