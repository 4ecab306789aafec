"""Gives attention on the CPU the kernel that torch would choose for it on a CUDA card.

No such kernel can run there, so this is for tensors that have only shapes. Which values an
attention keeps for backward depends on its kernel, and no other common op differs as much.
"""

import math
from typing import Any, Literal

import torch
from torch.nn import functional

from tightfit_measure import _torch

Kernel = Literal["cudnn", "flash", "efficient"]
"""The best attention kernel that a GPU has. It also has those later in this list."""

_WIDEST = 256
"""The widest head that cuDNN and flash attention can train."""
_ALIGNMENT = 8
"""The kernels read this many 16-bit numbers at once."""


def attention(
    best: Kernel,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Runs `scaled_dot_product_attention` with the kernel that a GPU with `best` would choose."""
    operands, how = (query, key, value), (dropout_p, is_causal)
    kernel, mask = _chosen(best, *operands, attn_mask, dropout_p), attn_mask
    if mask is not None and mask.dtype == torch.bool:
        zero, lowest = (torch.scalar_tensor(x, dtype=query.dtype) for x in (0, -math.inf))
        mask = torch.where(mask, zero, lowest)
    is_trained = torch.is_grad_enabled() and any(each.requires_grad for each in operands)
    run = _torch.ATTENTION[kernel]
    if kernel == "cudnn":
        return run(*operands, mask, is_trained, *how, scale=scale)[0]
    if kernel == "flash":
        width = query.size(-1)
        scale = 1 / math.sqrt(width) if scale is None else scale
        return run(*map(_padded, operands), *how, scale=scale)[0][..., :width]
    if kernel == "efficient":
        if mask is not None:
            mask = _padded(mask)[..., : key.size(2)].expand(*query.shape[:3], key.size(2))
        return run(*operands, mask, is_trained, *how, scale=scale)[0]
    return run(*operands, mask, *how, scale=scale, enable_gqa=enable_gqa)[0]


def _chosen(
    best: Kernel,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    dropout: float,
) -> str:
    operands, width = (query, key, value), query.size(-1)
    if query.element_size() > 4 or any(x.dim() != 4 or x.stride(-1) != 1 for x in operands):
        return "math"
    is_half = query.element_size() == 2
    is_aligned = all(x.size(-1) * x.element_size() % (2 * _ALIGNMENT) == 0 for x in operands)
    is_fixed = mask is None or not mask.requires_grad
    can_drop = _torch.CUDNN_DROPS_ANY_SHARE or 16 * dropout % 1 == 0
    if best == "cudnn" and is_half and is_aligned and is_fixed and can_drop and width <= _WIDEST:
        return "cudnn"
    is_plain = mask is None and width == value.size(-1) <= _WIDEST
    if best != "efficient" and is_half and is_plain:
        return "flash"
    is_known = best != "efficient" or query.dtype != torch.bfloat16
    has_heads = query.size(1) == key.size(1) or _torch.EFFICIENT_SHARES_HEADS
    return "efficient" if is_aligned and is_known and has_heads else "math"


def _padded(tensor: torch.Tensor) -> torch.Tensor:
    missing = -tensor.size(-1) % _ALIGNMENT
    return functional.pad(tensor, (0, missing)) if missing else tensor
