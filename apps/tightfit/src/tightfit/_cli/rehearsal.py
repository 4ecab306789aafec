"""Plans a workload through the same backend that would train it."""

from dataclasses import replace

from tightfit._cli.dry_run import DryRun, Setup, whole_aim
from tightfit._cli.outcome import Outcome, down_to
from tightfit._cli.pipeline import at_floor
from tightfit._cli.results import Progress
from tightfit._spec.model import SpecError
from tightfit_measure import Workload, WorkloadError
from tightfit_partition import Analysis, Planned, Request, partition
from tightfit_remat import Aim, BudgetError
from tightfit_report import Report
from tightfit_step import Budget


class Rehearsal:
    """An `Attempt` that does all its work at once."""

    def __init__(self, workload: Workload, setup: Setup, progress: Progress) -> None:
        self._workload, self._setup, self._progress = workload, setup, progress
        self._floors: list[Planned] = []
        self._run = DryRun(setup, self._partition)
        report, refusal = self._with_floor()
        self._outcome = Outcome(report, refusal, self._run.probed)
        self.room, self.floor = self._run.tracker.figures().room, report.floor

    def chosen(self) -> Report:
        return self._outcome.report

    def outcome(self) -> Outcome:
        return self._outcome

    def _partition(self, analysis: Analysis, request: Request) -> Planned:
        """Also plans a graph that is a whole step for its floor, while it is still traced."""
        planned = partition(analysis, request)
        if (aim := whole_aim(analysis, request)) is not None:
            lowest = replace(request, aiming=lambda *_: Aim("min"))
            self._floors.append(planned if aim.budget == "min" else partition(analysis, lowest))
        return planned

    def _with_floor(self) -> tuple[Report, str | None]:
        """The report of the run's budget or, with the refusal, that of the floor."""
        remat, backend = self._setup.spec.remat, self._run.backend
        if remat.policy != "peak":
            return _planned(self._workload, self._run), None
        try:
            report = _planned(self._workload, self._run)
        except BudgetError as error:
            refusal = str(error)
        else:
            step = backend.tracker.figures()
            if len(self._floors) == len(step.calls) == 1 and not step.hooks:
                (floor,) = self._floors
                size = floor.overhead.gross(floor.plan.peak)
                return down_to(self._as_budget(size, report), (floor.explain(),), report), None
            lowest = report if remat.budget == Budget("min") else self._lowest()
            return down_to(lowest.budget, lowest.graphs, report), None
        lowest, budget = self._lowest(), backend.tracker.figures().room
        is_below = budget is not None and budget < lowest.predicted_peak  # or it was max_sizes
        report = replace(lowest, footprint=backend.report().footprint)
        report = replace(report, budget=budget if is_below else None)
        return down_to(self._own_part(lowest), lowest.graphs, report), refusal

    def _as_budget(self, peak: int, report: Report) -> int:
        """A budget covers the gradients of earlier micro-batches. What a total leaves does not."""
        footprint = report.footprint
        return peak + footprint.accumulated if footprint.total is None else peak

    def _own_part(self, lowest: Report) -> int | None:
        """Returns the floor as this run's limit counts it. A total sets earlier gradients apart."""
        is_apart = self._run.tracker.figures().footprint.total is not None
        held = lowest.footprint.accumulated if is_apart else 0
        return lowest.budget and lowest.budget - held

    def _lowest(self) -> Report:
        self._progress("Finding the floor")
        setup = replace(self._setup, spec=at_floor(self._setup.spec))
        return _planned(self._workload, DryRun(setup))


def _planned(workload: Workload, run: DryRun) -> Report:
    try:
        run.settle(workload)
    except (BudgetError, SpecError, WorkloadError):
        raise
    except Exception:
        with workload.blamed():
            workload.forward(workload.loss_function())
        raise
    report = run.backend.report()
    if not report.graphs:
        raise WorkloadError(
            f"Dynamo compiled no part of {workload.name} that needs a gradient, so there is "
            "nothing to plan. TORCH_LOGS=graph_breaks says why."
        )
    return report
