"""Prepares a transformers model for fine-tuning as a script would: frozen, in 4 bits, with LoRA."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from tightfit_measure import _torch
from tightfit_measure._public_models import library, transformers
from tightfit_measure._workload import WorkloadError

_TASKS = {"SequenceClassification": "SEQ_CLS", "TokenClassification": "TOKEN_CLS"}


@dataclass(frozen=True)
class Lora:
    """Adapters on the linear layers of a model whose own weights are frozen."""

    rank: int
    dropout: float = 0.0
    nf4: bool = False
    """True if those layers' weights are stored in 4 bits, as in QLoRA."""


def keep_language_part(model: Any) -> None:
    """Freezes what a vision-language model does not run on text."""
    model.requires_grad_(False)
    for part in model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings():
        part.requires_grad_(True)


def with_adapters(model: Any, head: str, lora: Lora, device: torch.device) -> nn.Module:
    """Adds LoRA to the layers that are trained. peft keeps it in float32, and trains a classifier.

    peft takes the fused experts of some mixtures for linear layers, but has no dropout for them.
    So with dropout, or in a model that is partly frozen, the layers are named one by one.
    """
    peft, names, targets = library("peft", "peft"), _linear_layers(model), "all-linear"
    trained = [name for name in names if model.get_submodule(name).weight.requires_grad]
    if lora.dropout or trained != names:
        targets = "|".join(trained)  # A pattern, since peft rewrites the names in a list.
    if lora.nf4:
        _quantize(model, names, device)
    config = peft.LoraConfig(
        r=lora.rank, lora_dropout=lora.dropout, target_modules=targets, task_type=_TASKS.get(head)
    )
    try:
        adapted: nn.Module = peft.get_peft_model(model, config)
    except ValueError as error:
        raise WorkloadError(
            f"peft cannot add LoRA to the linear layers of a {type(model).__name__}: {error}\n"
            "Leave LoRA out, or add it yourself in a file.py:function that returns (model, batch)."
        ) from error
    return adapted if lora.nf4 else adapted.to(device)


def _linear_layers(model: Any) -> list[str]:
    """Returns the paths of the linear layers, apart from the model's output layer."""
    kinds = nn.Linear, transformers().Conv1D
    last = model.get_output_embeddings() or [*model.children()][-1]
    return [name for name, x in model.named_modules() if type(x) in kinds and x is not last]


def _quantize(model: Any, names: list[str], device: torch.device) -> None:
    """Replaces the layers as `BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")`.

    bitsandbytes' own class of parameter cannot wrap a tensor without memory, so a plain one carries
    its attributes. The scales are buffers, so that they are counted without an allocator.
    """
    bnb, dtype = library("bitsandbytes", "bitsandbytes"), model.dtype
    states = {}
    for name in names:
        plain = model.get_submodule(name)
        weight = plain.weight.detach() if isinstance(plain, nn.Linear) else plain.weight.detach().T
        with _torch.unset_fake_temporarily():
            layer = bnb.nn.Linear4bit(*weight.shape[::-1], False, dtype, device="meta")
        packed, states[name] = bnb.functional.quantize_4bit(
            weight.contiguous().to(device), quant_type="nf4"
        )
        layer.weight, layer.bias = nn.Parameter(packed, requires_grad=False), plain.bias
        layer.register_buffer("scales", states[name].absmax, persistent=False)
        model.set_submodule(name, layer)
    model.to(device)  # It replaces parameters that have no memory, and drops their attributes.
    for name, state in states.items():
        weight = model.get_submodule(name).weight
        vars(weight).update(quant_state=state, quant_type="nf4", compress_statistics=False)
    model.is_loaded_in_4bit = True  # By this peft chooses its 4-bit layers.
