"""What a command found, as plain data. ``--json`` prints these fields."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from tightfit._cli.options import Training

if TYPE_CHECKING:
    from tightfit_report import Report

Progress = Callable[[str], None]  # told what is about to start


@dataclass(frozen=True)
class Row:
    """One way to run the step. A figure is ``None`` where it could not be measured."""

    name: str
    peak: int | None = None
    flops: int | None = None
    seconds: float | None = None
    time_ratio: float | None = None  # to eager, as the median over alternating pairs
    note: str | None = None  # why figures are missing
    reserved: int | None = None  # on CUDA, what one warm step takes from the card


@dataclass(frozen=True)
class Gradients:
    """``matches`` is ``None`` when they could not be compared, and ``note`` then says why."""

    matches: bool | None
    difference: float | None = None  # also None when it is not finite
    tolerance: float | None = None
    parameter: str | None = None
    note: str | None = None


@dataclass(frozen=True)
class Trial:
    """A few steps under tightfit, beside eager."""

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
        """The promises that were not kept."""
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
                f"Gradients differ: that of {gradients.parameter} {apart}, "
                f"and the tolerance is {gradients.tolerance:.1e}."
            )
        return broken


@dataclass(frozen=True)
class Comparison(Trial):
    """A trial, and the same step as its peers run it."""

    peers: tuple[Row, ...]


@dataclass(frozen=True)
class Price:
    """What the plan for one length or batch size holds and costs."""

    size: int
    predicted_peak: int
    device_peak: int
    recomputed: float  # FLOPs, as a share of a plain step's
    cost: float  # over the fastest plan's


@dataclass(frozen=True)
class Found:
    """The largest batch that fits. The side that was searched is ``None`` if none does."""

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
    spec: dict[str, Any]
    training: Training
    workspace: Literal["measured", "estimated"]
    traced_layers: tuple[int, int] | None  # how many and of how many, if not all
    broken: list[str]
    found: Found | None
    report: "Report"  # of the floor plan, if the budget is below that
