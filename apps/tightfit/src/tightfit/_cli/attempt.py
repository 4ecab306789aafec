"""Plans one workload at one batch size and length, by a dry run of the backend that would train it.

An attempt has a `room`, the most that the step may use unless that depends on its own size, and a
`floor`, the least that it needs. A step that runs as a chain of blocks gets the chain's floor: its
whole graph may go lower, but takes minutes to trace for a large model.
"""

from dataclasses import replace
from functools import cached_property

from tightfit._cli.dry_run import DryRun, Setup
from tightfit._cli.foresight import Foresight
from tightfit._cli.results import Outcome, Progress
from tightfit._spec.model import at_floor
from tightfit_measure import Workload
from tightfit_partition import Analysis, Planned, Request, partition
from tightfit_remat import Aim, BudgetError
from tightfit_report import Report
from tightfit_step import Budget


class Rehearsal:
    """An attempt that plans the step as the job would, through the backend."""

    def __init__(self, workload: Workload, setup: Setup, progress: Progress) -> None:
        self._workload, self._setup, self._progress = workload, setup, progress
        self._floors: list[Planned] = []
        self._may_fit = True
        self.run = DryRun(setup, self._partition)

    @cached_property
    def outcome(self) -> Outcome:
        if self._setup.spec.remat.policy == "peak":
            return self._with_floor()
        return self.run.report(self._workload), None

    @property
    def chosen(self) -> Outcome:
        return self.outcome

    @property
    def floor(self) -> int | None:
        return self.outcome[0].floor

    @property
    def room(self) -> int | None:
        """It is 0 if the optimizer's update does not fit, which no smaller batch can change."""
        _, refusal = self.outcome
        return 0 if refusal and not self._may_fit else self.run.tracker.figures().room

    @property
    def cost(self) -> float:
        """The cost of the chosen plans, as a multiple of the fastest ones'."""
        graphs = self.chosen[0].graphs
        fastest = sum(graph.calls * graph.frontier[0].cost for graph in graphs)
        return sum(graph.calls * graph.cost for graph in graphs) / fastest if fastest else 1.0

    def _partition(self, analysis: Analysis, request: Request) -> Planned:
        """Plans a graph. If it is the whole step, plans its floor too, to save a second trace."""
        planned = partition(analysis, request)
        if (aim := _whole_aim(analysis, request)) is not None:
            lowest = replace(request, aiming=lambda *_: Aim("min"))
            self._floors.append(planned if aim.budget == "min" else partition(analysis, lowest))
        return planned

    def _with_floor(self) -> Outcome:
        try:
            report = self.run.report(self._workload)
        except BudgetError as error:
            refusal, self._may_fit = str(error), not error.subject.endswith("update")
        else:
            if self.run.has_offloaded:  # A floor for the step alone would hold every weight.
                return report, None
            return _down_to(self._lowest_given(report), report), None
        if self.run.has_offloaded and self.run.record(self._workload):
            return Foresight(self.run).outcome[0], refusal
        lowest, step = self._trace_at_floor(), self.run.tracker.figures()
        is_below = step.room is not None and step.room < lowest.predicted_peak  # else max_sizes
        report = replace(lowest, footprint=step.footprint, budget=step.room if is_below else None)
        return _down_to(lowest, report), refusal

    def _lowest_given(self, report: Report) -> Report:
        """Returns the report for `budget: min`, tracing again only if that is still unknown."""
        step = self.run.tracker.figures()
        if len(self._floors) == len(step.calls) == 1 and not step.hooks:
            (floor,) = self._floors
            budget = floor.overhead.gross(floor.plan.peak) + report.footprint.accumulated
            return replace(report, budget=budget, graphs=(floor.explain(),))
        return report if self._setup.spec.remat.budget == Budget("min") else self._trace_at_floor()

    def _trace_at_floor(self) -> Report:
        self._progress("Finding the floor")
        return DryRun(replace(self._setup, spec=at_floor(self._setup.spec))).report(self._workload)


Attempt = Rehearsal | Foresight


def _whole_aim(analysis: Analysis, request: Request) -> Aim | None:
    """Returns a graph's aim if it is the whole step. Raises if the update cannot fit."""
    aim = request.aiming(None, analysis.devices, request.overhead) if request.aiming else None
    return aim if aim and aim.most_held is None else None


def _down_to(lowest: Report, report: Report) -> Report:
    """Returns `report` with the floor and the frontier of `lowest`, the report for `budget: min`.

    Under a loose budget, tiled variants were never searched. The frontier ends at the floor that
    the compiler's own buffers give, which may differ from the simulated one.
    """
    apart = report.footprint.outside_budget(lowest.footprint.accumulated)
    floor, graphs = lowest.budget and lowest.budget - apart, report.graphs
    if len(graphs) == len(lowest.graphs) == 1 and floor is not None and not lowest.chain:
        (low,) = lowest.graphs
        above = [plan for plan in low.frontier if plan.peak > floor and plan.cost < low.cost]
        frontier = (*above, replace(low.frontier[-1], peak=floor, cost=low.cost))
        graphs = (replace(graphs[0], floor=floor, frontier=frontier),)
    return replace(report, floor=floor, graphs=graphs)
