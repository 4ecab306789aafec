"""Runs each Triton kernel in Triton's own interpreter, directly on the stub's memory.

`TRITON_INTERPRET` would also turn every kernel into an object that Dynamo does not know. Here a
kernel stays what it is on a card, and only its launch is replaced.
"""

from functools import partial
from typing import Any

import torch
import triton
from torch._compile import _disable_dynamo

from tightfit_nullgpu._values import device, lanes, language


def install() -> None:
    language.install()
    triton.JITFunction.run = _disable_dynamo(_launch)
    triton.runtime.Autotuner._bench = lambda *_, **__: [1.0] * 3  # All kernels take the same time.


def _launch(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
    if warmup:
        return
    own = {name: value for name, value in kwargs.items() if name in kernel.arg_names}
    bound = kernel.signature.bind(*args, **own)
    bound.apply_defaults()
    named = bound.arguments
    sides = [*(grid(named) if callable(grid) else grid), 1, 1][:3]
    for name, value in named.items():
        if isinstance(value, torch.Tensor) and not (value.is_cuda or value.is_pinned()):
            raise device.ContractError(f"{kernel.__name__} cannot reach {name}, a CPU tensor.")
    constants = {each.name for each in kernel.params if each.is_constexpr}
    named = {key: x if key in constants else language.argument(x) for key, x in named.items()}
    device.launch(lanes.run_grid, partial(kernel, **named), sides)
