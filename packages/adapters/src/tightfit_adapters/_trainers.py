"""Reads off the stack what a trainer means to do with the call or the backward that it runs."""

import functools
import math
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch.optim import Optimizer

import tightfit_step
from tightfit_adapters._library import Library
from tightfit_adapters._transformers import TESTED

_CLIPPING = "Clipping by the global norm or by value needs the gradients before the update"
_ACCUMULATION = "Gradient accumulation cannot work when each backward is an update"
LIBRARIES = (
    Library(
        "transformers",
        "transformers.trainer",
        TESTED,
        (
            "transformers.trainer:Trainer.train",
            "transformers.trainer:Trainer._get_grad_norm",
            "transformers.trainer:Trainer.prediction_step prediction_loss_only",
        ),
    ),
    Library("accelerate", "accelerate", ("1.15", "1.16"), ("accelerate:Accelerator.backward",)),
    Library("lightning", "lightning.pytorch", ("2.6", "2.6"), ("lightning.pytorch:Trainer.fit",)),
)
_check = functools.cache(Library.is_usable)


def step_in_backward(optimizer: Optimizer) -> tightfit_step.InBackward:
    """From now on `backward()` updates the optimizer's parameters, and leaves no `.grad`.

    The weights are those of the plain loop. What would make them differ, such as clipping before
    `step()`, raises. To undo it, call `remove()` on the result, or use that in a `with` block.
    """
    return tightfit_step.step_in_backward(optimizer, Trainers())


class Trainers(tightfit_step.TrainingLoop):
    """The loops of transformers' Trainer, Lightning and accelerate."""

    def conflicts(self, caller: FrameType) -> Iterator[tuple[str, str]]:
        for library in (each for each in LIBRARIES if each.module in sys.modules):
            _check(library)
        for trainer in _selves(caller, "transformers.trainer", "Trainer.train"):
            if 0 < (most := trainer.args.max_grad_norm or 0) < math.inf:
                yield f"Trainer's max_grad_norm is {most}. {_CLIPPING}", "Set it to 0"
            if (count := trainer.args.gradient_accumulation_steps) > 1:
                yield _accumulating("Trainer's gradient_accumulation_steps", count)
        for trainer in _selves(caller, "lightning", "Trainer.fit"):
            if most := trainer.gradient_clip_val:
                yield f"Lightning's gradient_clip_val is {most}. {_CLIPPING}", "Set it to None"
            if (count := trainer.accumulate_grad_batches) > 1:
                yield _accumulating("Lightning's accumulate_grad_batches", count)
        for accelerator in _selves(caller, "accelerate", "Accelerator.backward"):
            if not accelerator.sync_gradients:
                count = accelerator.gradient_accumulation_steps
                yield _accumulating("accelerate's gradient_accumulation_steps", count)

    def logs_norm(self, caller: FrameType) -> bool:
        return any(_selves(caller, "transformers.trainer", "Trainer.train"))

    def is_taking_norm(self, reader: FrameType) -> bool:
        return any(_selves(reader, "transformers.trainer", "Trainer._get_grad_norm"))


def running_trainer() -> Any:
    """Returns the Trainer whose `train` is on the stack, or None."""
    if LIBRARIES[0].module not in sys.modules or not _check(LIBRARIES[0]):
        return None
    return next(_selves(sys._getframe(), "transformers.trainer", "Trainer.train"), None)


def evaluating_trainer() -> FrameType | None:
    """Returns the frame of Trainer's own `prediction_step`, if that is on the stack."""
    if LIBRARIES[0].module not in sys.modules or not _check(LIBRARIES[0]):
        return None
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return next(filter(is_prediction_step, frames), None)


def is_prediction_step(frame: FrameType) -> bool:
    """True for Trainer's own `prediction_step`, which reads every field of the model's result."""
    is_trainers = frame.f_globals.get("__name__") == LIBRARIES[0].module
    return is_trainers and frame.f_code.co_qualname == "Trainer.prediction_step"


def wants_only_loss(prediction_step: FrameType) -> bool:
    return bool(prediction_step.f_locals["prediction_loss_only"])


def has_own_loss(prediction_step: FrameType) -> bool:
    """True if the trainer's class overrides `compute_loss`, which may then read any field."""
    method = prediction_step.f_locals["self"].compute_loss
    return getattr(method, "__module__", None) != LIBRARIES[0].module


def _accumulating(setting: str, count: int) -> tuple[str, str]:
    return f"{setting} is {count}. {_ACCUMULATION}", "Set it to 1"


def _selves(innermost: FrameType, module: str, method: str) -> Iterator[Any]:
    """Yields the `self` of each call of a library's method that is on the stack."""
    for frame, _ in traceback.walk_stack(innermost):
        if frame.f_code.co_qualname == method and module in frame.f_globals.get("__name__", ""):
            yield frame.f_locals["self"]
