"""Lets Dynamo trace a layer that Liger has patched, and keeps it out of Liger's fused loss.

Liger picks its rotary embedding's kernel in a function that Dynamo may not enter. That would break
the graph in every layer, so the pick is made while tracing.

Its fused loss reads a count from the card, and then sums a gradient in place, chunk by chunk. A
graph of the rest would hold a copy of that sum, and would be compiled for each number of chunks.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tightfit import _torch
from tightfit._backend.scope import has_budget

_ROPE = "liger_kernel.transformers.rope"
_TRITON_ROPE = "liger_kernel.ops.backends._triton.rope"
_LOSS = "liger_kernel.ops.fused_linear_cross_entropy"


def settle_liger() -> None:
    rope: Any = sys.modules.get(_ROPE)
    if hasattr(rope, "dispatch") and not isinstance(rope.dispatch, partial):
        rope.dispatch = partial(_dispatch, rope.dispatch)
    if loss := sys.modules.get(_LOSS):
        _torch.never_compile(loss.fused_linear_cross_entropy_forward)


def _dispatch(theirs: Callable[..., Any], name: str, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() and has_budget() and _picks_triton(name, args[0].device):
        return sys.modules[_TRITON_ROPE].rope_triton(*args, **kwargs)
    return theirs(name, *args, **kwargs)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _picks_triton(name: str, device: torch.device) -> bool:
    picked = sys.modules["liger_kernel.backends.dispatch"].resolve_impl(name, device=device)
    return picked.forward is getattr(sys.modules.get(_TRITON_ROPE), "rope_triton", False)
