"""Trains a workload for a few steps under a spec, and measures it against eager."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

import tightfit
import tightfit_measure as measure
from tightfit._backend.backend import Backend
from tightfit._backend.recipe import Recipe
from tightfit._backend.stages import StandIns
from tightfit._cli.results import Gradients, Progress, Row, Trial
from tightfit._cli.trainer import Trainer
from tightfit._spec.model import PipelineSpec, at_floor
from tightfit_measure import Workload

Step = Callable[[], None]
Loss = Callable[..., torch.Tensor]

OUT_OF_MEMORY = "out of memory"
_PAIRS = 5
"""Timed pairs of steps: an odd number for the median, and few enough to keep the command quick."""


@dataclass(frozen=True)
class Baseline:
    """The uncompiled step and its measurements. `step` is None if it ran out of memory."""

    row: Row
    step: Step | None


def try_out(
    workload: Workload, spec: PipelineSpec, trainer: Trainer, steps: int, progress: Progress
) -> tuple[Trial, Baseline]:
    eager = run_eager(workload, progress)
    loss = _compiled(workload, spec, trainer.optimizer)
    trained = trainer.train(loss, steps, progress)

    progress("Timing")
    ours, eager_seconds = measure_row("tightfit", workload.step(loss), workload, eager)
    ours = replace(ours, peak=max(trained.peak, ours.peak or 0))
    if workload.device.type == "cuda" and spec.runtime.kind == "graph_tree":
        ours = replace(ours, flops=None, note="FLOPs inside CUDA graphs cannot be counted")

    progress("Comparing gradients")
    with trainer.keeping_gradients():
        gradients = _gradients(workload, spec, loss, eager)
    trial = Trial(
        workload=workload.name,
        device=str(workload.device),
        spec=spec.model_dump(mode="json"),
        training=trainer.training,
        budget=trained.budget,
        predicted_peak=trained.predicted_peak,
        report=json.loads(trained.report.to_json()),
        losses=tuple(map(_finite, trained.losses)),
        tightfit=ours,
        eager=replace(eager.row, seconds=eager_seconds),
        gradients=gradients,
    )
    return trial, eager


def run_eager(workload: Workload, progress: Progress) -> Baseline:
    progress("Running eager")
    try:
        with workload.blamed():
            step = measure.peer_step(workload, "uncompiled")
            reading = measure.read(step, workload.device)
    except torch.OutOfMemoryError:
        workload.model.zero_grad(set_to_none=True)
        return Baseline(Row("eager", note=OUT_OF_MEMORY), None)
    return Baseline(
        Row("eager", reading.peak, reading.flops, time_ratio=1.0, reserved=reading.reserved), step
    )


def measure_row(
    name: str, step: Step, workload: Workload, eager: Baseline
) -> tuple[Row, float | None]:
    """Returns the row of a warmed-up step, and eager's seconds in the same timing run."""
    reading = measure.read(step, workload.device)
    timing = measure.time_pairs(step, eager.step or step, workload.device, pairs=_PAIRS)
    row = Row(name, reading.peak, reading.flops, timing.ours, reserved=reading.reserved)
    if eager.step is None:
        return row, None
    return replace(row, time_ratio=timing.ratio), timing.theirs


def _compiled(workload: Workload, spec: PipelineSpec, optimizer: object = None) -> Loss:
    """Returns the compiled loss. Its progress lines do not overwrite the command's spinner."""
    # The eager step that it is compared with needs every weight on the device.
    backend = Backend(spec, StandIns(may_move_weights=False), progress="plain")
    loss: Loss = Recipe(spec, None, {}).compile(workload.loss_function(), backend, optimizer)
    return loss


def _gradients(workload: Workload, spec: PipelineSpec, loss: Loss, eager: Baseline) -> Gradients:
    if eager.step is None:
        return Gradients(None, note="eager is out of memory")
    notes = []
    try:
        check = measure.check_gradients(workload, loss)
    except tightfit.BudgetError:  # Without dropout or the update, the floor may be higher.
        notes.append("at that graph's floor")
        lowest = _compiled(workload, at_floor(spec))
        check = measure.check_gradients(workload, lowest)
    if check is None:
        return Gradients(None, note="the step draws random numbers even with dropout off")
    return Gradients(
        matches=check.matches,
        difference=_finite(check.difference),
        tolerance=check.tolerance,
        parameter=check.parameter,
        note=", ".join(["with dropout off"] * check.dropout_off + notes) or None,
    )


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
