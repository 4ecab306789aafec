"""Plans a workload through the same backend that would train it."""

from dataclasses import replace
from typing import Any

from tightfit._cli.dry_run import DryRun, Setup
from tightfit._cli.outcome import Outcome, down_to
from tightfit._cli.pipeline import at_floor
from tightfit._cli.results import Progress
from tightfit._planning.planner import Aiming, Planned, Planner
from tightfit._spec.model import SpecError
from tightfit_measure import Workload, WorkloadError
from tightfit_remat import BudgetError
from tightfit_report import Report
from tightfit_step import Aim, Budget


class Rehearsal:
    """An `Attempt` that does all its work at once."""

    def __init__(self, workload: Workload, setup: Setup, progress: Progress) -> None:
        self._workload, self._setup, self._progress = workload, setup, progress
        self._floors: list[Planned] = []
        self._run = DryRun(setup, self._planner)
        report, refusal = self._with_floor()
        self._outcome = Outcome(report, refusal, self._run.probed)
        self.room, self.floor = self._run.backend.ledger.bytes, report.floor

    def chosen(self) -> Report:
        return self._outcome.report

    def outcome(self) -> Outcome:
        return self._outcome

    def _planner(self, *args: Any, **kwargs: Any) -> Planner:
        return _WithFloor(self._floors, *args, **kwargs)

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
            calls = backend.ledger.latest.calls
            if len(self._floors) == len(calls) == 1 and not calls[0].hooks:
                (floor,) = self._floors
                size = floor.overhead.gross(floor.plan.peak)
                return down_to(self._as_budget(size, report), (floor.explain(),), report), None
            lowest = report if remat.budget == Budget("min") else self._lowest()
            return down_to(lowest.budget, lowest.graphs, report), None
        lowest, budget = self._lowest(), backend.ledger.bytes
        is_below = budget is not None and budget < lowest.predicted_peak  # or it was max_sizes
        report = replace(lowest, footprint=backend.report().footprint)
        report = replace(report, budget=budget if is_below else None)
        return down_to(self._own_part(lowest), lowest.graphs, report), refusal

    def _as_budget(self, peak: int, report: Report) -> int:
        """A budget covers the gradients of earlier micro-batches. What a total leaves does not."""
        footprint = report.footprint
        return peak + footprint.accumulated if footprint and footprint.total is None else peak

    def _own_part(self, lowest: Report) -> int | None:
        is_apart = self._run.backend.ledger.job.is_whole_device
        held = lowest.footprint.accumulated if lowest.footprint and is_apart else 0
        return lowest.budget and lowest.budget - held

    def _lowest(self) -> Report:
        self._progress("Finding the floor")
        setup = replace(self._setup, spec=at_floor(self._setup.spec))
        return _planned(self._workload, DryRun(setup))


class _WithFloor(Planner):
    """Also plans a graph that is a whole step for its floor, while that is still traced."""

    def __init__(self, floors: list[Planned], *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._floors = floors

    def partition(self, aiming: Aiming | None, *rest: Any, **more: Any) -> Planned:
        planned = super().partition(aiming, *rest, **more)
        if aiming and (aim := self.aim(aiming)).most_held is None:
            is_floor = aim.budget == "min"
            self._floors.append(planned if is_floor else super().partition(lambda *_: Aim("min")))
        return planned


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
