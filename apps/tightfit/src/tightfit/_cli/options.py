"""The options that say what job a command runs or plans. They are checked without torch."""

import difflib
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

DTYPES = ("float32", "bfloat16", "float16")
OPTIMIZERS: dict[str, tuple[str, dict[str, Any]]] = {
    "adamw": ("AdamW", {}),
    "adamw-fused": ("AdamW", {"fused": True}),
    "adafactor": ("Adafactor", {"foreach": False}),
    "sgd": ("SGD", {}),
    "sgd-momentum": ("SGD", {"momentum": 0.9}),
}
"""Each with its class in `torch.optim`, and the arguments that bear on its memory."""

_SPELLINGS = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


class OptionError(ValueError):
    """An option has a value that is not known, or cannot go with another."""


@dataclass(frozen=True)
class Training:
    """What an iteration does beside one forward and backward."""

    optimizer: str | None = None
    accumulate: int = 1
    step_in_backward: bool = False


@dataclass(frozen=True)
class Model:
    """The arguments of `load_workload`."""

    name: str
    device: str | None
    batch_size: int | None
    length: int | None
    lora: int | None
    dtype: str | None


def read_training(optimizer: str | None, accumulate: int, step_in_backward: bool) -> Training:
    if step_in_backward and accumulate > 1:
        raise OptionError(
            f"--accumulate {accumulate} cannot go with --step-in-backward, which uses up each "
            "gradient as it is made. Leave one of them out."
        )
    if optimizer is not None:
        return Training(one_of(OPTIMIZERS, optimizer, "--optimizer"), accumulate, step_in_backward)
    return Training("adamw" if step_in_backward else None, accumulate, step_in_backward)


def read_dtype(written: str | None) -> str | None:
    if written is None:
        return None
    return one_of(DTYPES, _SPELLINGS.get(written.lower(), written), "--dtype")


def read_find(written: str, model: Model, has_total: bool, policy: object) -> str:
    what = one_of(("length", "batch"), written, "--find")
    option, size = ("--length", model.length)
    if what == "batch":
        option, size = "--batch-size", model.batch_size
    if size is not None:
        raise OptionError(f"--find {what} looks for what {option} {size} fixes. Leave one out.")
    if not model.name.lower().startswith("hf:"):
        raise OptionError(
            f"--find {what} makes batches of other sizes, and {model.name} brings its own. "
            "Use an hf: workload, or leave --find out."
        )
    if not has_total:
        raise OptionError(
            f"--find {what} needs the memory of the whole device. Give --total, such as 24GiB, or "
            "--gpu, and no budget."
        )
    if policy != "peak":
        raise OptionError(
            f"--find {what} needs a floor, and the policy {policy!r} has none. Use `policy: peak`."
        )
    return what


def one_of(names: Collection[str], written: str, option: str) -> str:
    """The name that was meant, in whatever case and with whatever separators."""
    known, key = {_letters(name): name for name in names}, _letters(written)
    if key in known:
        return known[key]
    near = difflib.get_close_matches(key, known, 1)
    guess = f" Did you mean {known[near[0]]}?" if near else ""
    raise OptionError(f"{option} {written!r} is not known.{guess} Choose from {', '.join(names)}.")


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))
