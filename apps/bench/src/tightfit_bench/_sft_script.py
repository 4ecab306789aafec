"""The main job as a user's script: SFTTrainer with its defaults, a LoRA and accumulation."""

import tempfile
import time
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

import datasets
import numpy as np
import tokenizers
import torch
import transformers
import trl
from numpy.typing import NDArray

import tightfit

from ._recipes import llama_8b, lora, tile_mlps


@dataclass(frozen=True)
class Script:
    layers: int
    width: int
    lengths: list[int]
    """The length of each row of one update. Each row is a micro-batch."""
    updates: int
    compiler: str
    device: str


@dataclass(frozen=True)
class Update:
    seconds: float
    loss: float
    allocated: int
    """The peak since the process began, as is `reserved`. Both are 0 on a CPU."""
    reserved: int
    gradient: NDArray[np.float32] | None = field(repr=False)
    """The gradient of the first update only, when all contenders have the same weights."""


def train(pipe: Connection, contender: str, script: Script) -> None:
    """Trains, waiting for a message on `pipe` before each update and replying with an `Update`."""
    model = llama_8b(script.layers, script.width, script.device)
    if contender == "expert":
        tile_mlps(model, max(script.lengths))
        for layer in model.model.layers:
            layer.compile(backend=script.compiler)
    elif contender not in ("trl", "liger"):
        tightfit.apply(model, {"compile": {"compiler": script.compiler}}, total=contender)

    lengths = script.lengths * script.updates
    rows = [{"input_ids": torch.randint(model.config.vocab_size, (n,))} for n in lengths]
    with tempfile.TemporaryDirectory() as folder:
        config = trl.SFTConfig(
            folder,
            use_cpu=script.device == "cpu",
            per_device_train_batch_size=1,
            gradient_accumulation_steps=len(script.lengths),
            use_liger_kernel=contender == "liger",
            max_length=None,
            num_train_epochs=1,
            train_sampling_strategy="sequential",
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
        )
        trl.SFTTrainer(
            model,
            config,
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=_tokenizer(),
            # A LoRA that starts from zero would leave half of the first gradients at zero.
            peft_config=lora(task_type="CAUSAL_LM", init_lora_weights=False),
            callbacks=[_Turns(pipe, torch.device(script.device))],
        ).train()


def _tokenizer() -> Any:
    """Returns a tokenizer that only defines the padding, since the rows are tokens already."""
    words = tokenizers.models.WordLevel({"<eos>": 0}, unk_token="<eos>")
    core = tokenizers.Tokenizer(words)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>")


class _Turns(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self, pipe: Connection, device: torch.device) -> None:
        self._pipe, self._device = pipe, device
        self._gradient: NDArray[np.float32] | None = None

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._pipe.recv()
        self._start = time.perf_counter()

    def on_pre_optimizer_step(self, _: Any, state: Any, *__: Any, model: Any, **___: Any) -> None:
        if not state.global_step:
            trained = (each for each in model.parameters() if each.requires_grad)
            self._gradient = torch.cat([p.grad.cpu().float().flatten() for p in trained]).numpy()

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        """Reports the update. The trainer has read the loss, so the GPU has finished."""
        if "loss" in logs:
            seconds = time.perf_counter() - self._start
            stats = torch.cuda.memory_stats(self._device) if self._device.type == "cuda" else {}
            allocated = stats.get("allocated_bytes.all.peak", 0)
            reserved = stats.get("reserved_bytes.all.peak", 0)
            self._pipe.send(Update(seconds, logs["loss"], allocated, reserved, self._gradient))
            self._gradient = None

    def on_train_end(self, *_: Any, **__: Any) -> None:
        """Waits, so that this process does not exit while another is being timed."""
        self._pipe.recv()
