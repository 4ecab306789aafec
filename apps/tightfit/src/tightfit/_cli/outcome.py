"""What planning one workload at one size gives, however it was done."""

from dataclasses import dataclass, replace
from typing import Protocol

from tightfit_report import GraphReport, Report


@dataclass(frozen=True)
class Outcome:
    report: Report
    """Of the floor plan, if there is a refusal."""
    refusal: str | None = None
    probed: bool = False
    layers: tuple[int, int] | None = None
    """How many were traced, and of how many, if not all."""


class Attempt(Protocol):
    """It may put off the work that `floor` does not need."""

    @property
    def room(self) -> int | None:
        """The most that the step may hold, unless that depends on its own size."""

    @property
    def floor(self) -> int | None:
        """It may be approximate until there is an outcome."""

    def chosen(self) -> Report:
        """The outcome's report, though perhaps without its floor."""

    def outcome(self) -> Outcome: ...


def down_to(floor: int | None, lowest: tuple[GraphReport, ...], report: Report) -> Report:
    """`report` with the whole frontier: under a loose budget, rewrites were never looked at.

    It ends at the floor that the compiler's own buffers give, which the simulated one may miss.
    """
    graphs = report.graphs
    if len(graphs) == len(lowest) == 1 and floor is not None:
        (low,) = lowest
        above = [plan for plan in low.frontier if plan.peak > floor and plan.cost < low.cost]
        frontier = (*above, replace(low.frontier[-1], peak=floor, cost=low.cost))
        graphs = (replace(graphs[0], floor=floor, frontier=frontier),)
    return replace(report, floor=floor, graphs=graphs)
