"""Gives TRL's head shorter tiles on the CPU, for one step's forward and for its backward.

Its tiles are sized for its Triton kernel. The torch ops that stand in for that take a mebibyte for
each row, which is more than the rest of most steps, and out of any plan's reach.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch

from tightfit import _torch

_MODULE, _SETTING = "trl.kernels.chunked_logprob", "TOKEN_CHUNK_SIZE"
_ROWS = 128
"""Each tile casts the whole weight again, so shorter ones would be slower."""


def with_short_tiles(call: Callable[[], Any], arguments: dict[str, Any]) -> Any:
    module = sys.modules.get(_MODULE)
    if not (module and arguments.get("fused_lm_head") and _is_on_cpu(arguments)):
        return call()
    settings, usual = vars(module), getattr(module, _SETTING)

    def restore() -> None:
        settings[_SETTING] = usual

    def before_backward(_: object) -> None:
        settings[_SETTING] = min(usual, _ROWS)
        _torch.after_backward(restore)

    settings[_SETTING] = min(usual, _ROWS)
    try:
        result = call()
    finally:
        restore()
    for each in _torch.tree_leaves(result):
        if getattr(each, "grad_fn", None):
            _torch.before_backward_of(each, before_backward)
    return result


def _is_on_cpu(arguments: dict[str, Any]) -> bool:
    return all(each.is_cpu for each in arguments.values() if isinstance(each, torch.Tensor))
