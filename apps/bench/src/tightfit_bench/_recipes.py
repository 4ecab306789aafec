"""Whole iterations of fine-tuning a Llama with AdamW, and the ways to make them fit."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import tightfit

Loss = Callable[[], torch.Tensor]
Step = Callable[[], None]
_LOSS_CHUNKS, _MLP_TILES = 16, 8
_LONG = 4
"""The expert tiles the MLPs where a row has this many times the model's width in tokens."""
_HEAD_WIDTH = 128
"""The width of an attention head in Llama 3.1."""


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    words: int
    length: int
    micro_batches: int = 1


SHAPES = {
    "full": Shape(8, 384, 4096, 384),
    "accumulate": Shape(8, 384, 4096, 384, micro_batches=2),
    "long": Shape(8, 128, 2048, 4096),
}


class Job:
    """A model and its batch. Each recipe changes the model, so each needs a job of its own."""

    def __init__(self, shape: Shape, device: str) -> None:
        heads = shape.width // 32
        self.model: Any = _llama(shape.layers, shape.width, heads, shape.words).to(device)
        self._shape, self._ids = shape, torch.randint(shape.words, (1, shape.length)).to(device)

    def plain(self) -> Step:
        return self._iteration(self._loss, self._adamw())

    def checkpointed(self, **options: bool) -> Step:
        self.model.gradient_checkpointing_enable(**options)
        return self.plain()

    def expert(self) -> Step:
        """Checkpoints, chunks the loss, tiles MLPs, and updates in backward if it can."""
        self.model.gradient_checkpointing_enable()
        tile_mlps(self.model, self._shape.length)
        if self._shape.micro_batches > 1:
            return self._iteration(self._loss_in_chunks, self._adamw())
        own = {each: torch.optim.AdamW([each], fused=True) for each in self.model.parameters()}
        for parameter in own:
            parameter.register_post_accumulate_grad_hook(lambda each: _update(own[each]))
        return self._iteration(self._loss_in_chunks, None)

    def fitted(self, compiler: str, budget: object, **remat: object) -> Step:
        optimizer = self._adamw()
        if self._shape.micro_batches == 1:
            tightfit.step_in_backward(optimizer)
        spec = {"remat": remat, "compile": {"compiler": compiler}}
        self.step = tightfit.compile(self._loss, spec, budget=budget)
        return self._iteration(self.step, optimizer)

    def _adamw(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.model.parameters(), fused=True)

    def _iteration(self, loss: Loss, optimizer: torch.optim.Optimizer | None) -> Step:
        def run() -> None:
            for _ in range(self._shape.micro_batches):
                torch.autograd.backward(loss())
            if optimizer:
                _update(optimizer)

        return run

    def _loss(self) -> torch.Tensor:
        loss: torch.Tensor = self.model(input_ids=self._ids, labels=self._ids).loss
        return loss

    def _loss_in_chunks(self) -> torch.Tensor:
        return loss_in_chunks(self.model, self._ids)


def loss_in_chunks(model: Any, ids: torch.Tensor) -> torch.Tensor:
    """Returns the loss of one row. The logits of only one chunk exist at a time."""

    def summed(hidden: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(model.lm_head(hidden).float(), labels, reduction="sum")

    hidden, labels = model.model(ids).last_hidden_state[0, :-1], ids[0, 1:]
    chunks = zip(hidden.chunk(_LOSS_CHUNKS), labels.chunk(_LOSS_CHUNKS), strict=True)
    sums = [checkpoint(summed, *chunk, use_reentrant=False) for chunk in chunks]
    return torch.stack(sums).sum() / len(labels)


def llama_8b(layers: int, width: int, device: str) -> Any:
    """Returns a bfloat16 Llama whose other sizes scale from Llama 8B's at a width of 4,096."""
    heads, words = max(width // _HEAD_WIDTH, 1), 128256 * width // 4096
    with torch.device(device):
        return _llama(layers, width, heads, words, torch.bfloat16)


def _llama(layers: int, width: int, heads: int, words: int, dtype: Any = torch.float32) -> Any:
    import transformers

    config = transformers.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=width * 7 // 2,
        num_attention_heads=heads,
        num_key_value_heads=max(heads // 4, 1),
        vocab_size=words,
        max_position_embeddings=2**20,
        use_cache=False,
    )
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).train()


def lora(**options: Any) -> Any:
    import peft

    return peft.LoraConfig(r=32, target_modules="all-linear", **options)


def tile_mlps(model: Any, length: int) -> None:
    if length >= _LONG * model.config.hidden_size:
        for layer in model.model.layers:
            layer.mlp.forward = partial(_in_tiles, layer.mlp.forward)


def _in_tiles(mlp: Callable[[torch.Tensor], torch.Tensor], hidden: torch.Tensor) -> torch.Tensor:
    tiles = hidden.chunk(_MLP_TILES, dim=1)
    return torch.cat([checkpoint(mlp, tile, use_reentrant=False) for tile in tiles], dim=1)


def as_one_document() -> AbstractContextManager[object]:
    """Tells uncompiled transformers that no row is packed. The null GPU has no values to read."""
    from transformers import masking_utils

    find: Any = masking_utils.find_packed_sequence_indices
    return mock.patch.object(
        masking_utils,
        "find_packed_sequence_indices",
        lambda positions: find(positions) if torch.compiler.is_compiling() else None,
    )


def warmed(run: Step) -> Step:
    """Returns `run` after calling it twice, so that compiling and first allocations are over."""
    run()
    run()
    return run


def _update(optimizer: torch.optim.Optimizer) -> None:
    optimizer.step()
    optimizer.zero_grad()
