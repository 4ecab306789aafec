"""Small forms of today's model families, and an eager oracle for dropout that is drawn in tiles."""

import contextlib
import math
from unittest import mock

import peft
import torch
import transformers as tf

WORDS = 96
SIZES = {
    "num_hidden_layers": 1,
    "vocab_size": WORDS,
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "use_cache": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 48}
FAMILIES = {
    "llama": {"attn_implementation": "eager"},
    "gemma2": {"attn_implementation": "eager", "sliding_window": 200},
    "gpt_oss": {"num_local_experts": 6, "num_experts_per_tok": 3, "intermediate_size": 80},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 192, "output_router_logits": True},
    "qwen3_moe": EXPERTS,
}


def model_of(family, dtype=torch.float32, device="cpu", **sizes):
    torch.manual_seed(0)
    config = tf.AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | sizes)
    return tf.AutoModelForCausalLM.from_config(config, dtype=dtype).to(device).train()


def with_lora(model, **settings):
    config = peft.LoraConfig(r=8, init_lora_weights=False, **settings)
    return peft.get_peft_model(model, config).train()


def batch_of(length=520, device="cpu", padding=37):
    """Two rows, of which the second is padded on the left."""
    ids = torch.randint(3, WORDS, (2, length), generator=torch.Generator().manual_seed(length))
    mask = torch.ones_like(ids)
    mask[1, :padding] = 0
    given = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    return {name: each.to(device) for name, each in given.items()}


def gradients(model, batch):
    torch.manual_seed(1)
    model.zero_grad()
    model(**batch).loss.backward()
    return {name: x.grad.float().cpu() for name, x in model.named_parameters() if x.requires_grad}


def assert_close(got, want, tolerance):
    least = max(each.norm() for each in want.values()) / 1000
    for name, right in want.items():
        assert (got[name] - right).norm() <= tolerance * max(right.norm(), least), name


@contextlib.contextmanager
def dropout_as_in_tiles(is_tiled=lambda _: True):
    """Has eager's dropout draw the mask that tiles would, for the values that `is_tiled` picks."""

    def dropout(x, p=0.5, training=True, inplace=False):
        if not (training and p and is_tiled(x)):
            return theirs(x, p, training, inplace)
        *rows, width = x.shape
        keys = (torch.rand(width + math.prod(rows), device=x.device) * 2**25).int() | 1
        product = keys[width:].view(*rows, 1) * keys[:width]
        return x * ((product ^ product >> 16) * product >= int(p * 2**32) - 2**31) / (1 - p)

    theirs = torch.nn.functional.dropout
    with mock.patch("torch.nn.functional.dropout", dropout):
        yield
