"""Runs each Triton kernel in Triton's own interpreter, directly on the stub's memory.

`TRITON_INTERPRET` would also turn every kernel into an object that Dynamo does not know. Here a
kernel stays what it is on a card, and only its launch is replaced.
"""

import itertools
from functools import partial
from typing import Any

import numpy as np
import torch
import triton

from tightfit_nullgpu._values import device, language

_ELEMENTS = 2**17
"""A block of this size costs NumPy far more than it costs the interpreter, and stays in cache."""


def install() -> None:
    language.install()
    triton.JITFunction.run = torch._disable_dynamo(_launch)
    triton.runtime.Autotuner._bench = lambda *_, **__: [1.0] * 3  # All kernels take the same time.


def _launch(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
    if warmup:
        return
    own = {name: value for name, value in kwargs.items() if name in kernel.arg_names}
    bound = kernel.signature.bind(*args, **own)
    bound.apply_defaults()
    named = bound.arguments
    sides = [*(grid(named) if callable(grid) else grid), 1, 1][:3]
    if kernel.__name__.startswith(("triton_poi_", "triton_red_", "triton_per_")):
        _widen(kernel, named, sides)
    for name, value in named.items():
        if isinstance(value, torch.Tensor) and not (value.is_cuda or value.is_pinned()):
            raise device.ContractError(f"{kernel.__name__} cannot reach {name}, a CPU tensor.")
    constants = {each.name for each in kernel.params if each.is_constexpr}
    named = {key: x if key in constants else language.argument(x) for key, x in named.items()}
    device.launch(partial(_run, kernel, named, sides))


def _run(kernel: Any, named: dict[str, Any], sides: list[int]) -> None:
    with language.interpreting() as builder, np.errstate(all="ignore"):
        builder.set_grid_dim(*sides)
        for place in itertools.product(*map(range, sides)):
            builder.set_grid_idx(*place)
            kernel(**named)


def _widen(kernel: Any, named: dict[str, Any], sides: list[int]) -> None:
    """Gives a kernel of Inductor's fewer and larger blocks, as its autotuner might."""
    count, block = named.get("xnumel"), named.get("XBLOCK")
    if not (count and block) or sides[0] != -(-count // block) or "RSPLIT_SIZE" in named:
        return
    beside = named.get("R0_BLOCK", named.get("r0_numel", 1)) * named.get("YBLOCK", 1)
    is_masked = "xmask = xindex < xnumel" in kernel.src
    while block < count and 2 * block * beside <= _ELEMENTS:
        if not is_masked and count % (2 * block):
            break
        block *= 2
    named["XBLOCK"], sides[0] = block, -(-count // block)
