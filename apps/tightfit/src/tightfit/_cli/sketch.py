"""Plans a one-graph step for a card that is not here, from its problems alone.

No compiler can be asked about such a card, so nothing needs the graph once it has been described.
A deep model's problems can then come from a trace of a few layers.
"""

import time
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any, NoReturn

from tightfit._cli.dry_run import DryRun, Setup, whole_aim
from tightfit._cli.outcome import Outcome, down_to
from tightfit._cli.results import Progress
from tightfit_adapters import shortened, stack_of
from tightfit_graph import Problem
from tightfit_measure import Workload
from tightfit_partition import Analysis, Request, describe, solve
from tightfit_remat import Aim, BudgetError, Stack, UnrepeatableError, Variant, deepened
from tightfit_report import GraphReport, Report, explain


def sketch(workload: Workload, setup: Setup, progress: Progress) -> "Sketch | None":
    """Returns None if the step is more than one graph of fixed sizes, or the spec needs more."""
    spec = setup.spec
    is_plain = spec.remat.policy == "peak" and spec.runtime.kind == "direct"
    if not (setup.card and is_plain and spec.remat.limit) or spec.remat.max_sizes:
        return None
    if stack := workload.batches and stack_of(workload.model):
        try:
            return made if (made := Sketch(workload, setup, stack)).problems else None
        except UnrepeatableError as reason:
            progress(f"Tracing all {stack.layers} layers, since {reason}")
    return made if (made := Sketch(workload, setup, None)).problems else None


class Sketch:
    """An `Attempt` that solves only what it is asked for. It needs to have `problems`."""

    def __init__(self, workload: Workload, setup: Setup, stack: Stack | None) -> None:
        self.problems: list[Problem] = []
        """The whole model's problem in each variant."""
        self._aim, self._searches = Aim("min"), dict[Any, Any]()
        self._refusal: BudgetError | None = None
        self._floor: int | None = None
        self._is_traced, self._run = False, DryRun(setup, self._describe)
        self._layers = (stack.traced, stack.layers) if stack else None
        model, tracker = workload.model, self._run.tracker
        tracker.note([*model.parameters(), *model.buffers()], is_whole=True)
        try:
            with shortened(model, stack) if stack else nullcontext():
                self._run.settle(workload)
        except Exception as error:  # If the whole model fails too, its rehearsal says why.
            if stack and not self._is_traced:
                raise UnrepeatableError("the model does not run with fewer") from error
        self.problems = [deepened(each, stack) if stack else each for each in self.problems]
        self.room = 0 if self._refusal else tracker.figures().room

    @property
    def floor(self) -> int:
        """Until there is an outcome, the floor of the last variant, which is tiled furthest."""
        if self._floor is None:
            self._floor = self._plan(Aim("min"), self.problems[-1:]).predicted_peak
        return self._floor

    def chosen(self) -> Report:
        return self._chosen[0]

    def outcome(self) -> Outcome:
        report, refusal = self._chosen
        self._floor = self._lowest.predicted_peak
        reserved = self._aim.beside if report.footprint.total is None else 0
        report = down_to(self._floor + reserved, (self._lowest,), report)
        return Outcome(report, refusal, layers=self._layers)

    def _describe(self, analysis: Analysis, request: Request) -> NoReturn:
        """Stands in for `partition`. It takes the problems, and ends the dry run."""
        aim: Aim | None = self._aim
        try:
            aim = whole_aim(analysis, request)
        except BudgetError as error:
            self._refusal = error.with_traceback(None)
        if aim and not analysis.variants.traced.problem.symbols:
            self._aim, self.problems = aim, describe(analysis, request)
        self._settings, self._is_traced = analysis.settings, True
        raise RuntimeError("The graph has been described, and is not to be compiled.")

    @cached_property
    def _chosen(self) -> tuple[Report, str | None]:
        refusal, report = self._refusal, self._run.backend.report()
        try:
            graph = self._plan(self._aim, self.problems)
        except BudgetError as error:
            graph, refusal = self._lowest, self._run.tracker.restated(error)
        budget, peak = graph.budget if refusal is None else self.room, graph.predicted_peak
        if report.footprint.total is not None and budget and refusal is None:
            budget = max(budget - self._aim.beside, peak)
        report = replace(report, budget=budget, predicted_peak=peak, graphs=(graph,))
        return report, str(refusal) if refusal else None

    @cached_property
    def _lowest(self) -> GraphReport:
        return self._plan(Aim("min"), self.problems)

    def _plan(self, aim: Aim, problems: list[Problem]) -> GraphReport:
        start = time.perf_counter()
        plan = solve(map(Variant, problems), aim, self._settings, self._searches)
        return explain(problems[plan.variant], plan, planning_seconds=time.perf_counter() - start)
