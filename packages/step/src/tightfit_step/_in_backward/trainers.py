"""Reads off the stack what a training library means to do after the backward that it runs."""

import math
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

CLIPPING = "Clipping by the global norm or by value needs the gradients before the update"
ACCUMULATION = "Gradient accumulation cannot work when each backward is an update"


def conflicts(caller: FrameType) -> Iterator[tuple[str, str]]:
    """Each setting of the calling libraries that rules out an update in backward, and a remedy."""
    for trainer in _selves(caller, "transformers.trainer", "Trainer.train"):
        if 0 < (most := trainer.args.max_grad_norm or 0) < math.inf:
            yield f"Trainer's max_grad_norm is {most}. {CLIPPING}", "Set it to 0"
        if (count := trainer.args.gradient_accumulation_steps) > 1:
            yield f"Trainer's gradient_accumulation_steps is {count}. {ACCUMULATION}", "Set it to 1"
    for trainer in _selves(caller, "lightning", "Trainer.fit"):
        if most := trainer.gradient_clip_val:
            yield f"Lightning's gradient_clip_val is {most}. {CLIPPING}", "Set it to None"
        if (count := trainer.accumulate_grad_batches) > 1:
            yield f"Lightning's accumulate_grad_batches is {count}. {ACCUMULATION}", "Set it to 1"
    for accelerator in _selves(caller, "accelerate", "Accelerator.backward"):
        if not accelerator.sync_gradients:
            count = accelerator.gradient_accumulation_steps
            cause = f"accelerate's gradient_accumulation_steps is {count}. {ACCUMULATION}"
            yield cause, "Set it to 1"


def logs_norm(caller: FrameType) -> bool:
    """Whether the caller is transformers' Trainer, which logs the gradients' norm."""
    return any(_selves(caller, "transformers.trainer", "Trainer.train"))


def is_taking_norm(reader: FrameType) -> bool:
    """Whether a `.grad` is being read for that log, which needs only its norm."""
    return any(_selves(reader, "transformers.trainer", "Trainer._get_grad_norm"))


def _selves(innermost: FrameType, module: str, method: str) -> Iterator[Any]:
    for frame, _ in traceback.walk_stack(innermost):
        if frame.f_code.co_qualname == method and module in frame.f_globals.get("__name__", ""):
            yield frame.f_locals["self"]
