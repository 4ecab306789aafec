"""What a command found, as plain data. ``--json`` prints these fields."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from tightfit._cli.options import Node, Training

if TYPE_CHECKING:
    from tightfit_report import Report

Progress = Callable[[str], None]  # called with the name of each stage as it starts
Outcome = tuple["Report", str | None]
"""The chosen plan's report and None or, if the step does not fit, the floor plan's and why."""


@dataclass(frozen=True)
class Row:
    """One way to run the step. A figure is ``None`` where it could not be measured."""

    name: str
    peak: int | None = None
    flops: int | None = None
    seconds: float | None = None
    time_ratio: float | None = None  # to eager, as the median over alternating pairs
    note: str | None = None  # why figures are missing
    reserved: int | None = None  # on CUDA, the memory reserved during one warmed-up step


@dataclass(frozen=True)
class Gradients:
    """The comparison with eager's gradients. If `matches` is None, `note` says why."""

    matches: bool | None
    difference: float | None = None  # also None when it is not finite
    tolerance: float | None = None
    parameter: str | None = None
    note: str | None = None


@dataclass(frozen=True)
class Trial:
    """A few steps under tightfit, measured against eager."""

    workload: str
    device: str
    spec: dict[str, Any]
    training: Training
    budget: int | None
    predicted_peak: int
    report: dict[str, Any]
    losses: tuple[float | None, ...]  # None where not finite, which JSON cannot hold
    tightfit: Row
    eager: Row
    gradients: Gradients

    @property
    def broken(self) -> list[str]:
        """A message for each failure: a peak over the budget, or gradients unlike eager's."""
        broken = []
        peak, gradients = self.tightfit.peak, self.gradients
        if self.budget is not None and peak is not None and peak > self.budget:
            broken.append(
                f"Over budget: the measured peak is {peak:,} bytes, "
                f"and the budget is {self.budget:,}."
            )
        if gradients.matches is False:
            apart = "is not finite"
            if gradients.difference is not None:
                apart = f"is {gradients.difference:.1e} from eager's"
            broken.append(
                f"Gradients differ: the gradient of {gradients.parameter} {apart}, "
                f"and the tolerance is {gradients.tolerance:.1e}."
            )
        return broken


@dataclass(frozen=True)
class Comparison(Trial):
    """A trial, and the same step under stock torch.compile and block checkpointing."""

    peers: tuple[Row, ...]


@dataclass(frozen=True)
class Price:
    """The peak and the cost of the plan for one length or batch size."""

    size: int
    predicted_peak: int
    device_peak: int
    recomputed: float  # FLOPs, as a share of a plain step's
    cost: float  # as a multiple of the fastest plan's


@dataclass(frozen=True)
class Found:
    """The largest batch that fits. The dimension that was searched is None if nothing fits."""

    searched: str
    length: int | None
    batch: int | None
    limit: Literal["memory", "model"]
    costs: tuple[Price, ...]


@dataclass(frozen=True)
class Forecast:
    """A step that was planned and not run."""

    workload: str
    device: str
    gpu: str | None
    node: Node
    spec: dict[str, Any]
    training: Training
    workspace: Literal["measured", "estimated"]
    broken: list[str]
    found: Found | None
    report: "Report"  # of the floor plan, if the budget is below that
