"""Today's model families as they are fine-tuned, with LoRA and its dropout. Nothing is downloaded.

Each has its real widths, and a small form for a CPU. The vocabulary is small in both, so that the
figures are the layers' and not the loss head's.
"""

from typing import Any, NamedTuple

import torch

from tightfit_measure._hub_workload import from_config
from tightfit_measure._public_models import transformers
from tightfit_measure._tuning import Lora
from tightfit_measure._workload import Batches

_LORA = Lora(rank=16, dropout=0.05)
_SHARED = {"vocab_size": 1024, "max_position_embeddings": 2**20, "pad_token_id": 0}
_SMALL = {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
_WIDE = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}


class _Family(NamedTuple):
    model_type: str
    real: dict[str, Any]
    """Where the real model differs from its config's defaults."""
    small: dict[str, Any]
    """Where the small form differs from the real one, beyond `_SMALL`."""


_FAMILIES = {
    "qwen3": _Family("qwen3", _WIDE | {"intermediate_size": 12288}, {"intermediate_size": 768}),
    "qwen3_moe": _Family(
        "qwen3_moe",
        {"moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
        | {"hidden_size": 2048, "head_dim": 128},
        {"moe_intermediate_size": 96, "num_experts": 16},
    ),
    "qwen3_5": _Family(
        "qwen3_5_text",
        {},
        {"intermediate_size": 768, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
        | {"linear_key_head_dim": 64, "linear_value_head_dim": 64},
    ),
    "llama3": _Family("llama", _WIDE | {"intermediate_size": 14336}, {"intermediate_size": 896}),
    "gemma2": _Family(
        "gemma2",
        {"hidden_size": 3584, "intermediate_size": 14336, "attn_implementation": "eager"}
        | {"num_attention_heads": 16, "num_key_value_heads": 8},
        {"intermediate_size": 1024, "sliding_window": 256, "query_pre_attn_scalar": 64},
    ),
    "gpt_oss": _Family(
        "gpt_oss", {"num_local_experts": 32}, {"intermediate_size": 256, "num_local_experts": 8}
    ),
}
FAMILIES = tuple(_FAMILIES)


def from_family(
    name: str,
    is_real: bool,
    layers: int | None,
    length: int | None,
    dtype: torch.dtype | None,
    device: torch.device,
) -> tuple[torch.nn.Module, Batches]:
    family, layers = _FAMILIES[name], layers or (2 if is_real else 8)
    sizes = _SHARED | family.real | ({} if is_real else _SMALL | family.small)
    if name == "qwen3_5":  # Every fourth layer has full attention, or the last of fewer.
        sizes["full_attention_interval"] = min(layers, 4)
    config = transformers().AutoConfig.for_model(
        family.model_type, num_hidden_layers=layers, **sizes
    )
    length = length or (16384 if is_real else 1024)
    return from_config(config, name, 1, length, _LORA, dtype, device)
