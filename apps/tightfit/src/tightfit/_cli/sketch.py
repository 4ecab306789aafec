"""Plans a one-graph step for a card that is not here, from its problems alone.

No compiler can be asked about such a card, so nothing needs the graph once it has been described.
A deep model's problems can then come from a trace of a few layers.
"""

import time
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import tightfit_remat as remat
from tightfit._cli.dry_run import DryRun, Setup
from tightfit._cli.layers import shortened, stack_of
from tightfit._cli.outcome import Outcome, down_to
from tightfit._cli.results import Progress
from tightfit._planning.deepen import Stack, UnrepeatableError, deepened
from tightfit._planning.planner import Aiming, Planned, Planner
from tightfit._stages.build import build_policy
from tightfit_graph import Problem
from tightfit_measure import Workload
from tightfit_report import GraphReport, Report, explain
from tightfit_step import Aim


def sketch(workload: Workload, setup: Setup, progress: Progress) -> "Sketch | None":
    """None if the step is more than one graph of fixed sizes, or the spec needs more than that."""
    spec = setup.spec
    is_plain = spec.remat.policy == "peak" and spec.runtime.kind == "direct"
    if not (setup.card and is_plain and spec.remat.limit) or spec.remat.max_sizes:
        return None
    if stack := workload.batches and stack_of(workload.model):
        try:
            return _traced(workload, setup, stack)
        except UnrepeatableError as reason:
            progress(f"Tracing all {stack.layers} layers, since {reason}")
    return _traced(workload, setup, None)


class Sketch:
    """An `Attempt`. `problems` are the variants."""

    def __init__(
        self, run: DryRun, problems: list[Problem], traced: "_Traced", stack: Stack | None
    ) -> None:
        self._backend, self._problems, self._traced = run.backend, problems, traced
        self._layers = (stack.traced, stack.layers) if stack else None
        self._policy, self._searches = build_policy(run.backend.spec), dict[Any, Any]()
        self.room = 0 if traced.refusal else run.backend.ledger.bytes
        self._floor: int | None = None

    @property
    def floor(self) -> int:
        """At first that of the last variant, which is tiled furthest."""
        if self._floor is None:
            self._floor = self._plan(Aim("min"), self._problems[-1:]).predicted_peak
        return self._floor

    def chosen(self) -> Report:
        return self._chosen[0]

    def outcome(self) -> Outcome:
        report, refusal = self._chosen
        self._floor = self._lowest.predicted_peak
        beside = 0 if self._backend.ledger.job.is_whole_device else self._traced.aim.beside
        report = down_to(self._floor + beside, (self._lowest,), report)
        return Outcome(report, refusal, layers=self._layers)

    @cached_property
    def _chosen(self) -> tuple[Report, str | None]:
        aim, refusal, job = self._traced.aim, self._traced.refusal, self._backend.ledger.job
        try:
            graph = self._plan(aim, self._problems)
        except remat.BudgetError as error:
            refusal = job.restated(error)
            graph = self._lowest
        budget, peak = graph.budget if refusal is None else self.room, graph.predicted_peak
        if job.is_whole_device and budget and refusal is None:
            budget = max(budget - aim.beside, peak)
        report = self._backend.report()
        report = replace(report, budget=budget, predicted_peak=peak, graphs=(graph,))
        return report, str(refusal) if refusal else None

    @cached_property
    def _lowest(self) -> GraphReport:
        return self._plan(Aim("min"), self._problems)

    def _plan(self, aim: Aim, problems: list[Problem]) -> GraphReport:
        start, (first, *rest) = time.perf_counter(), problems
        variants = map(remat.Variant, rest)
        plan = remat.plan(
            first, policy=self._policy, variants=variants, searches=self._searches, **vars(aim)
        )
        return explain(problems[plan.variant], plan, planning_seconds=time.perf_counter() - start)


class _Traced(BaseException):
    """Ends the trace. It is no `Exception`, which Dynamo would report as a crash."""

    def __init__(self, problems: list[Problem], aim: Aim, refusal: Exception | None) -> None:
        self.problems, self.aim, self.refusal = problems, aim, refusal


class _Describer(Planner):
    def partition(self, aiming: Aiming | None, *rest: Any, **more: Any) -> Planned:
        if aiming is None:
            return super().partition(aiming, *rest, **more)
        try:
            aim, refusal = self.aim(aiming), None
        except remat.BudgetError as error:  # The optimizer's update does not fit.
            aim, refusal = Aim("min"), error.with_traceback(None)
        raise _Traced(self.problems() if aim.most_held is None else [], aim, refusal)


def _traced(workload: Workload, setup: Setup, stack: Stack | None) -> Sketch | None:
    model, run = workload.model, DryRun(setup, _Describer)
    lasting = [*model.parameters(), *model.buffers()]
    run.backend.ledger.job.beside.note(lasting, lasting)
    try:
        with shortened(model, stack) if stack else nullcontext():
            run.settle(workload)
    except _Traced as traced:
        problems = [deepened(each, stack) if stack else each for each in traced.problems]
        return Sketch(run, problems, traced.with_traceback(None), stack) if problems else None
    except Exception as error:  # If the whole model fails, its rehearsal says why.
        if stack:
            raise UnrepeatableError("the model does not run with fewer") from error
    return None
