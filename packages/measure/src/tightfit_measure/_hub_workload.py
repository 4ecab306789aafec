"""Builds the workload ``hf:NAME_OR_FOLDER`` from a Hugging Face config.

Only the config is read. Weights and batch are random, which changes neither memory nor FLOPs.
"""

from functools import partial
from pathlib import Path
from typing import Any

import torch

from tightfit_measure._public_models import images, library, tokens, transformers
from tightfit_measure._tuning import Lora, keep_language_part, with_adapters
from tightfit_measure._workload import Batches, WorkloadError

# Each head with its table in transformers, in order of preference for a config that names none.
_HEADS = {
    "Seq2SeqLM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "MaskedLM": "MODEL_FOR_MASKED_LM_MAPPING",
    "CausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "ImageTextToText": "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
    "ImageClassification": "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING",
    "SequenceClassification": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "TokenClassification": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",
}
_WRITERS = "CausalLM", "ImageTextToText"
_OTHERWISE = "Write a function that returns (model, batch), and pass file.py:function."


def from_hub(
    source: str,
    batch_size: int | None,
    length: int | None,
    lora: Lora | None,
    dtype: torch.dtype | None,
    device: torch.device,
) -> tuple[torch.nn.Module, Batches]:
    if lora:
        library("peft", "peft")  # Before the model is built, which may take minutes.
    return from_config(_config(source), source, batch_size, length, lora, dtype, device)


def from_config(
    config: Any,
    source: str,
    batch_size: int | None,
    length: int | None,
    lora: Lora | None,
    dtype: torch.dtype | None,
    device: torch.device,
) -> tuple[torch.nn.Module, Batches]:
    head = _head(config, source)
    for each in config, config.get_text_config():
        if hasattr(each, "use_cache"):
            each.use_cache = False
    factory = getattr(transformers(), f"AutoModelFor{head}")
    model = factory.from_config(
        config, trust_remote_code=False, **({"dtype": dtype} if dtype else {})
    )
    if head in _WRITERS and getattr(model, "loss_type", "") is None:
        model.loss_type = "ForCausalLM"  # left unset, a logged warning breaks the graph
    rows, dtype = batch_size or 8, model.dtype
    if head in _WRITERS and model.config.get_text_config() is not model.config:
        keep_language_part(model)
    model = with_adapters(model, head, lora, device) if lora else model.to(device)
    if head != "ImageClassification":
        return model, _texts(config, head, rows, length, _longest(model, config))
    if length is not None:
        raise WorkloadError(f"hf:{source} reads images, which have no length. Leave it out.")
    side = getattr(config, "image_size", 224)
    if not isinstance(side, int):
        raise WorkloadError(f"hf:{source} has the image size {side}, not one number. {_OTHERWISE}")

    def make(count: int, _: None) -> dict[str, torch.Tensor]:
        batch = images(count, side, config.num_labels, getattr(config, "num_channels", 3))
        return batch | {"pixel_values": batch["pixel_values"].to(dtype)}

    return model, Batches(make, rows, None)


def _config(source: str) -> Any:
    reader = transformers().AutoConfig
    folder = Path(source).expanduser()
    if folder.is_dir():
        if not (folder / "config.json").is_file():
            raise WorkloadError(f"{folder} holds no config.json. Name a model's own folder.")
        source = str(folder)
    elif not source or source.startswith((".", "/", "~")):
        raise WorkloadError(f"{source!r} is not a folder. Write hf:NAME or hf:FOLDER.")
    try:
        return reader.from_pretrained(source, trust_remote_code=False)
    except (OSError, ValueError, ImportError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise WorkloadError(
            f"The config of hf:{source} cannot be read: {cause}\n"
            f"Check the name or the folder. For a model that brings its own code: {_OTHERWISE}"
        ) from error


def _head(config: Any, source: str) -> str:
    offered = {}
    for head, table in _HEADS.items():
        classes = getattr(transformers(), table).get(type(config), None) or ()
        if classes:
            classes = classes if isinstance(classes, tuple) else (classes,)
            offered[head] = {each.__name__ for each in classes}
    named = [head for head in offered if offered[head] & set(config.architectures or ())]
    for head in [*named, *offered]:
        return head
    raise WorkloadError(
        f"hf:{source} is a {config.model_type!r} model, and a batch can be made up only for "
        f"language models and text or image classifiers. {_OTHERWISE}"
    )


def _longest(model: torch.nn.Module, config: Any) -> int:
    """Returns the longest input, or -1. RoBERTa's positions start after its padding index."""
    longest: int = getattr(config.get_text_config(), "max_position_embeddings", None) or -1
    for name, table in model.named_modules():
        if name.endswith("position_embeddings") and getattr(table, "padding_idx", None):
            return longest - int(table.padding_idx) - 1
    return longest


def _texts(config: Any, head: str, rows: int, length: int | None, longest: int) -> Batches:
    if length is None:
        length = min(256, longest) if longest > 0 else 256
    if 0 < longest < length:
        raise WorkloadError(f"A length of {length} is over the model's {longest}. Lower it.")
    return Batches(partial(_text_batch, config, head), rows, length, max(longest, 0) or None)


def _text_batch(config: Any, head: str, rows: int, length: int) -> dict[str, torch.Tensor]:
    batch = tokens(config.get_text_config().vocab_size, rows, length)
    if head == "TokenClassification":
        batch["labels"] = torch.randint(config.num_labels, (rows, length))
    elif head == "SequenceClassification":
        regression = config.num_labels == 1
        batch["labels"] = (
            torch.randn(rows) if regression else torch.randint(config.num_labels, (rows,))
        )
        if config.is_encoder_decoder:  # these classify from the end-of-text token
            batch["input_ids"][:, -1] = config.eos_token_id
    return batch
