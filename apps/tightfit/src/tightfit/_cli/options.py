"""The options that describe the job which a command runs or plans. Checking them needs no torch."""

import difflib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

DTYPES = ("float32", "bfloat16", "float16")
OPTIMIZERS: dict[str, tuple[str, dict[str, Any]]] = {
    "adamw": ("AdamW", {}),
    "adamw-fused": ("AdamW", {"fused": True}),
    "adamw-8bit": ("AdamW8bit", {}),
    "adafactor": ("Adafactor", {"foreach": False}),
    "sgd": ("SGD", {}),
    "sgd-momentum": ("SGD", {"momentum": 0.9}),
}
"""Each name's class in `torch.optim` or bitsandbytes, and the arguments that affect its memory."""
ENGINES = ("fsdp", "ddp")

_SPELLINGS = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_MOST_GPUS = 1024
"""The ranks are listed in a tensor, and a dry run keeps the values of no larger one."""
_WORKLOADS = (
    "transformer or unet; with the transformers library, llama, gpt2, bert, vit, resnet, "
    "wide_vocab, t5 or hf:NAME_OR_FOLDER; with peft too, qwen3, qwen3_moe, qwen3_5, llama3, gemma2 "
    "or gpt_oss; or file.py:function returning (model, batch)."
)


class OptionError(ValueError):
    """An option has an unknown value, or conflicts with another option."""


@dataclass(frozen=True)
class Training:
    """What an iteration does in addition to one forward and backward."""

    optimizer: str | None = None
    accumulate: int = 1
    step_in_backward: bool = False


@dataclass(frozen=True)
class Node:
    """The cards that train together, and their engine. One card has none."""

    gpus: int = 1
    shard: str | None = None


@dataclass(frozen=True)
class Job:
    """The argument and the options that `run`, `plan` and `compare` share, as they were typed."""

    workload: Annotated[str, Argument(metavar="WORKLOAD", help=_WORKLOADS)] = "transformer"
    spec: Annotated[Path | None, Option(metavar="FILE", help="A YAML or JSON spec.")] = None
    budget: Annotated[
        str | None,
        Option(
            "--budget",
            metavar="BUDGET",
            help="Memory for the step alone: 6GiB, 50%, min or auto. Overrides the spec. "
            "If no budget or total is given anywhere, 50%.",
        ),
    ] = None
    total: Annotated[
        str | None,
        Option(
            metavar="SIZE",
            help="Instead of a budget: memory for the whole job, with weights and optimizer state.",
        ),
    ] = None
    device: Annotated[str | None, Option(help="cpu, cuda or cuda:N. CUDA when present.")] = None
    batch_size: Annotated[int | None, Option(min=1, help="Batch size of an hf: workload.")] = None
    length: Annotated[int | None, Option(min=1, help="Sequence length of an hf: workload.")] = None
    lora: Annotated[
        int | None,
        Option(min=1, metavar="RANK", help="Train only LoRA adapters, in an hf: workload."),
    ] = None
    lora_dropout: Annotated[
        float | None, Option(metavar="P", help="The dropout of those adapters, such as 0.05.")
    ] = None
    quantize: Annotated[
        str | None,
        Option(metavar="nf4", help="Store the linear layers under the adapters in 4 bits (QLoRA)."),
    ] = None
    dtype: Annotated[
        str | None, Option(metavar="NAME", help=f"The weights' dtype: {', '.join(DTYPES)}.")
    ] = None
    optimizer: Annotated[str | None, Option(metavar="NAME", help=", ".join(OPTIMIZERS))] = None
    accumulate: Annotated[int, Option(min=1, metavar="N", help="Micro-batches per update.")] = 1
    step_in_backward: Annotated[
        bool, Option("--step-in-backward", help="Update each weight once its gradient is ready.")
    ] = False
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False

    def training(self, needs_optimizer: bool = False) -> Training:
        """Returns the checked training options. If an optimizer is needed, AdamW is the default."""
        if self.step_in_backward and self.accumulate > 1:
            raise OptionError(
                f"--accumulate {self.accumulate} cannot go with --step-in-backward, which applies "
                "and frees each gradient as soon as it is ready. Leave one of them out."
            )
        optimizer = "adamw" if needs_optimizer or self.step_in_backward else None
        if self.optimizer is not None:
            optimizer = one_of(OPTIMIZERS, self.optimizer, "--optimizer")
        return Training(optimizer, self.accumulate, self.step_in_backward)

    def adapters(self) -> tuple[int, float, bool] | None:
        """Returns the checked rank and dropout of LoRA, and whether the weights are in 4 bits."""
        if self.quantize is not None:
            one_of(("nf4",), self.quantize, "--quantize")
        if self.lora_dropout is not None and not 0 <= self.lora_dropout < 1:
            raise OptionError(
                f"--lora-dropout {self.lora_dropout:g} is out of range. Give a probability from 0 "
                "to below 1, such as 0.05."
            )
        for option, given in ("--lora-dropout", self.lora_dropout), ("--quantize", self.quantize):
            if given is not None and self.lora is None:
                raise OptionError(
                    f"{option} {given} needs adapters to train. Give --lora, such as 16."
                )
        return (self.lora, self.lora_dropout or 0.0, bool(self.quantize)) if self.lora else None


def read_dtype(written: str | None) -> str | None:
    if written is None:
        return None
    return one_of(DTYPES, _SPELLINGS.get(written.lower(), written), "--dtype")


def read_node(gpus: int | None, shard: str | None, job: Job, has_gpu: bool) -> Node:
    engine = ENGINES[0] if shard is None else one_of(ENGINES, shard, "--shard")
    if gpus is None and shard is not None:
        raise OptionError(f"--shard {engine} needs the number of cards. Give --gpus, such as 8.")
    if gpus is not None and not has_gpu:
        raise OptionError(f"--gpus {gpus} needs the kind of card. Give --gpu, such as h100.")
    if gpus is not None and not 1 <= gpus <= _MOST_GPUS:
        raise OptionError(f"--gpus {gpus} is out of range. Give from 1 to {_MOST_GPUS:,} cards.")
    if gpus is None or gpus == 1:
        return Node()
    if engine == "ddp" and job.step_in_backward:
        raise OptionError(
            "--step-in-backward cannot go with --shard ddp, which reduces a gradient only after "
            "it would have been applied. Leave it out, or use --shard fsdp."
        )
    if engine == "fsdp" and job.quantize:
        raise OptionError(
            f"--quantize {job.quantize} cannot be planned with --shard fsdp, which stores packed "
            "weights in another way. Leave it out, or use --shard ddp."
        )
    return Node(gpus, engine)


def read_find(written: str, job: Job, has_total: bool, policy: object) -> str:
    what = one_of(("length", "batch"), written, "--find")
    option, size = ("--batch-size", job.batch_size) if what == "batch" else ("--length", job.length)
    if size is not None:
        raise OptionError(f"--find {what} looks for what {option} {size} fixes. Leave one out.")
    if not job.workload.lower().startswith("hf:"):
        raise OptionError(
            f"--find {what} must build batches of other sizes, but {job.workload} brings its own "
            "batch. Use an hf: workload, or leave --find out."
        )
    if not has_total:
        raise OptionError(
            f"--find {what} needs the memory of the whole device. Give --total, such as 24GiB, or "
            "--gpu, and no budget."
        )
    if policy != "peak":
        raise OptionError(
            f"--find {what} needs the lowest peak of each size, which the policy {policy!r} does "
            "not search for. Use `policy: peak`."
        )
    return what


def check_offload(has_total: bool, node: Node, find: str | None) -> None:
    if not has_total:
        raise OptionError(
            "--offload needs the memory of the whole device. Give --total, such as 24GiB, or "
            "--gpu, and no budget."
        )
    if node.shard:
        raise OptionError(
            f"--offload cannot go with --gpus {node.gpus}, since weights are offloaded only in a "
            "job of one process. Leave one of them out."
        )
    if find is not None:
        raise OptionError(
            f"--find {find} cannot go with --offload, where a larger size only keeps fewer weights "
            "on the device. Plan one size, with --length and --batch-size."
        )


def one_of(names: Collection[str], written: str, option: str) -> str:
    """Returns the name that `written` spells, ignoring case and separators."""
    known, key = {_letters(name): name for name in names}, _letters(written)
    if key in known:
        return known[key]
    near = difflib.get_close_matches(key, known, 1)
    guess = f" Did you mean {known[near[0]]}?" if near else ""
    raise OptionError(f"{option} {written!r} is not known.{guess} Choose from {', '.join(names)}.")


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))
