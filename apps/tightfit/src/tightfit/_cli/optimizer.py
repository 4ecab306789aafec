"""Builds the optimizer that `--optimizer` names."""

import importlib.util
from collections.abc import Iterable
from typing import Any

import torch

from tightfit._cli.options import OPTIMIZERS, OptionError

LEARNING_RATE = 0.01
"""Enough to see the loss move in three steps of SGD."""
_ADAPTIVE_RATE = 1e-4
"""Adaptive optimizers move every weight by about the rate, however small its gradient."""
_LEAST_QUANTIZED, _BLOCK = 4096, 256
"""bitsandbytes keeps float32 state for a smaller parameter, and else a scale for each block."""


class AdamW8bit(torch.optim.Optimizer):
    """Makes the state that bitsandbytes' optimizer does, for a plan. It updates nothing.

    The real one cannot step on shapes alone. Its CUDA kernels work in place.
    """

    def __init__(self, parameters: Iterable[torch.Tensor], lr: float) -> None:
        super().__init__(parameters, {"lr": lr})

    def step(self, closure: Any = None) -> Any:
        for each in (x for group in self.param_groups for x in group["params"]):
            count = each.numel()
            parts = [(count, torch.uint8), (-(-count // _BLOCK), torch.float32)]
            parts = parts if count >= _LEAST_QUANTIZED else [(count, torch.float32)]
            self.state[each]["moments"] = [each.new_empty(n, dtype=x) for n, x in 2 * parts]


def build_optimizer(
    name: str, model: torch.nn.Module, on_card: bool, has_values: bool = True
) -> torch.optim.Optimizer:
    """Returns the optimizer, with the `foreach` setting that torch picks for real tensors."""
    kind, given = OPTIMIZERS[name]
    rate = LEARNING_RATE if kind == "SGD" else _ADAPTIVE_RATE
    trained = [each for each in model.parameters() if each.requires_grad]
    if kind == AdamW8bit.__name__:
        return (_from_bitsandbytes(name, kind) if has_values else AdamW8bit)(trained, lr=rate)
    form = {} if "fused" in given else {"foreach": on_card}
    made: torch.optim.Optimizer = getattr(torch.optim, kind)(trained, lr=rate, **form | given)
    return made


def _from_bitsandbytes(name: str, kind: str) -> Any:
    if not importlib.util.find_spec("bitsandbytes"):
        raise OptionError(
            f"--optimizer {name} needs the bitsandbytes library, which is not installed. "
            "Run: pip install bitsandbytes (with uv: uv pip install bitsandbytes)"
        )
    return getattr(importlib.import_module("bitsandbytes.optim"), kind)
