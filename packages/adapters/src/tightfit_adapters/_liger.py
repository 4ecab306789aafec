"""The adapter for models that Liger has patched.

Liger picks its rotary embedding's kernel in a function that Dynamo may not enter. That would break
the graph in every layer, so the pick is made while tracing.

Its fused loss is left uncompiled. It reads a count from the card, and then sums a gradient in
place, chunk by chunk. A graph of the rest would hold a copy of that sum, and would be compiled for
each number of chunks.
"""

import pkgutil
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from tightfit_adapters import _torch
from tightfit_adapters._library import Adapter, Library
from tightfit_adapters._scope import has_budget
from tightfit_step import replace_attribute

_ROPE = "liger_kernel.transformers.rope"
_TRITON_ROPE = "liger_kernel.ops.backends._triton.rope"
_RESOLVE = "liger_kernel.backends.dispatch:resolve_impl"
_LOSS = "liger_kernel.ops.fused_linear_cross_entropy:fused_linear_cross_entropy_forward"


class Liger(Adapter):
    library = Library(
        "liger-kernel",
        "liger_kernel.transformers",
        ("0.8", "0.8"),
        (f"{_ROPE}:dispatch", f"{_TRITON_ROPE}:rope_triton", _RESOLVE, _LOSS),
    )

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._loss = pkgutil.resolve_name(_LOSS)
        replace_attribute(self, sys.modules[_ROPE], "dispatch", partial(partial, _dispatch))

    def before_call(self, arguments: Mapping[str, Any], is_planned: bool) -> None:
        _torch.skip_frames(self, self._loss, with_callees=True)  # A reset of Dynamo may undo it.


def _dispatch(theirs: Callable[..., Any], name: str, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() and has_budget() and _picks_triton(name, args[0].device):
        return sys.modules[_TRITON_ROPE].rope_triton(*args, **kwargs)
    return theirs(name, *args, **kwargs)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _picks_triton(name: str, device: torch.device) -> bool:
    picked = pkgutil.resolve_name(_RESOLVE)(name, device=device)
    return picked.forward is sys.modules[_TRITON_ROPE].rope_triton
