"""Public architectures from ``transformers``, sized for two CPU cores. Nothing is downloaded."""

import importlib
from functools import partial
from typing import Any

import torch

from tightfit_measure._workload import WorkloadError

Built = tuple[torch.nn.Module, dict[str, torch.Tensor]]


def library(name: str, requirement: str) -> Any:
    """Imports an optional library, or raises an error with the command that installs it."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        raise WorkloadError(
            f"This workload needs the {name} library, which is not installed. "
            f"Run: pip install {requirement} (with uv: uv pip install {requirement})"
        ) from None


transformers = partial(library, "transformers", '"transformers>=5"')


def tokens(vocabulary: int = 2048, rows: int = 8, length: int = 256) -> dict[str, torch.Tensor]:
    ids = torch.randint(3, vocabulary, (rows, length))
    return {"input_ids": ids, "labels": ids.clone()}


def images(count: int, side: int, classes: int = 100, channels: int = 3) -> dict[str, torch.Tensor]:
    pixels = torch.randn(count, channels, side, side)
    return {"pixel_values": pixels, "labels": torch.randint(classes, (count,))}


def _encoder(layers: int = 8) -> dict[str, int]:
    return {"num_hidden_layers": layers, "hidden_size": 256, "num_attention_heads": 4}


def llama() -> Built:
    config = transformers().LlamaConfig(
        **_encoder(), intermediate_size=704, num_key_value_heads=2, vocab_size=2048, use_cache=False
    )
    return transformers().LlamaForCausalLM(config), tokens()


def gpt2() -> Built:
    config = transformers().GPT2Config(
        n_layer=8, n_embd=256, n_head=4, n_positions=256, vocab_size=2048, use_cache=False
    )
    model = transformers().GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # left unset, a logged warning breaks the graph before the loss
    return model, tokens()


def bert() -> Built:
    config = transformers().BertConfig(**_encoder(), intermediate_size=1024, vocab_size=2048)
    return transformers().BertForMaskedLM(config), tokens()


def vit() -> Built:
    config = transformers().ViTConfig(**_encoder(), intermediate_size=1024, num_labels=100)
    return transformers().ViTForImageClassification(config), images(12, 224)


def resnet() -> Built:
    config = transformers().ResNetConfig(
        embedding_size=32, hidden_sizes=[128, 256, 512, 1024], depths=[3, 4, 6, 3], num_labels=100
    )
    return transformers().ResNetForImageClassification(config), images(16, 160)


def wide_vocab() -> Built:
    """A Llama whose logits outweigh its layers, as in most real language-model fine-tuning."""
    config = transformers().LlamaConfig(
        **_encoder(layers=4), intermediate_size=704, vocab_size=32000, use_cache=False
    )
    return transformers().LlamaForCausalLM(config), tokens(32000)


def t5() -> Built:
    """An encoder-decoder: every decoder layer reads the encoder's output."""
    config = transformers().T5Config(
        num_layers=4,
        d_model=256,
        d_kv=64,
        num_heads=4,
        d_ff=1024,
        vocab_size=2048,
        decoder_start_token_id=0,
        use_cache=False,
    )
    batch = tokens() | {"labels": tokens(length=128)["labels"]}
    return transformers().T5ForConditionalGeneration(config), batch
