"""Runs a workload's iterations as the options say, and measures their steps."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import starmap

import torch

import tightfit
import tightfit_measure as measure
from tightfit._cli.optimizer import LEARNING_RATE, build_optimizer
from tightfit._cli.options import Training
from tightfit._cli.results import Progress
from tightfit_measure import Workload
from tightfit_report import Report


@dataclass(frozen=True)
class Trained:
    """The highest figures of any micro-batch, including the gradients of earlier ones."""

    losses: list[float]
    peak: int
    budget: int | None
    predicted_peak: int
    report: Report


class Trainer:
    """Trains a workload. With `step_in_backward`, every later backward updates the model."""

    def __init__(self, workload: Workload, training: Training) -> None:
        self.training, self._workload = training, workload
        self.optimizer = None
        if training.optimizer:
            on_card = workload.device.type == "cuda"
            self.optimizer = build_optimizer(training.optimizer, workload.model, on_card)
        if self.optimizer and training.step_in_backward:
            _make_state(self.optimizer)
            self._in_backward = tightfit.step_in_backward(self.optimizer)

    def train(self, loss: Callable[..., torch.Tensor], steps: int, progress: Progress) -> Trained:
        workload, losses, reports = self._workload, list[float](), list[Report]()
        once = replace(workload, micro_batches=1)

        def micro_batches(index: int) -> None:
            progress(f"Step {index + 1} of {steps}" if index else "Planning and compiling step 1")
            reports.clear()
            for _ in range(workload.micro_batches):
                value = float(once.backward(loss))
                reports.append(tightfit.report(loss))
            losses.append(value)

        def descending() -> None:
            for index in range(steps):
                micro_batches(index)
                _descend(workload.model)

        def updating(optimizer: torch.optim.Optimizer) -> Iterator[int]:
            """Yields each step's peak. The update is not measured, since no budget covers it."""
            for index in range(steps):
                yield measure.peak(partial(micro_batches, index), workload.device)
                if not self.training.step_in_backward:
                    optimizer.step()
                    optimizer.zero_grad()

        if self.optimizer:
            peak = max(updating(self.optimizer))
        else:
            peak = measure.peak(descending, workload.device)
        budgets, peaks = zip(*starmap(_with_accumulated, enumerate(reports)), strict=True)
        budget = None if None in budgets else max(budgets)
        return Trained(losses, peak, budget, max(peaks), tightfit.report(loss))

    @contextmanager
    def keeping_gradients(self) -> Iterator[None]:
        if self.optimizer and self.training.step_in_backward:
            self._in_backward.remove()
            yield
            self._in_backward = tightfit.step_in_backward(self.optimizer)
        else:
            yield


def _with_accumulated(earlier: int, report: Report) -> tuple[int | None, int]:
    """Returns a micro-batch's budget and predicted peak, both with the earlier ones' gradients."""
    budget, footprint = report.budget, report.footprint
    held = footprint.gradients if earlier else 0
    if budget is not None:
        budget += footprint.outside_budget(held)
    return budget, report.predicted_peak + held


def _make_state(optimizer: torch.optim.Optimizer) -> None:
    """Creates the optimizer's state now, so the meter does not count it. No weight changes."""
    (group,) = optimizer.param_groups
    rate, group["lr"] = group["lr"], 0.0
    for parameter in group["params"]:
        parameter.grad = torch.zeros_like(parameter)
        optimizer.step()
        parameter.grad = None
    group["lr"] = rate


def _descend(model: torch.nn.Module) -> None:
    """Plain SGD, in place: it allocates nothing that the meter would add to the step's peak."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.add_(parameter.grad, alpha=-LEARNING_RATE)
    model.zero_grad(set_to_none=True)
