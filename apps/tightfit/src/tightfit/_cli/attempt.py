"""Plans one workload at one batch size and length, in one of two ways.

A `Rehearsal` runs the backend that would train the workload, so it serves any step. A `Sketch` is
much quicker, but serves only a one-graph step on a GPU that is not here. No compiler can be asked
about such a GPU, so the graph is not needed once it has been described as problems. A deep model's
problems can then come from a trace of a few layers, and each is solved only when it is needed.

Both have a `room`, the most that the step may use unless that depends on its own size, and a
`floor`, the least that it needs.
"""

import time
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any, NoReturn

from tightfit._cli.dry_run import DryRun, Setup
from tightfit._cli.results import Progress
from tightfit._spec.model import at_floor
from tightfit_adapters import shortened, stack_of
from tightfit_graph import Problem
from tightfit_measure import Workload
from tightfit_partition import Analysis, Planned, Request, describe, partition, solve
from tightfit_remat import Aim, BudgetError, Stack, UnrepeatableError, Variant, deepened
from tightfit_report import GraphReport, Report, explain
from tightfit_step import Budget

Outcome = tuple[Report, str | None]
"""The chosen plan's report and None or, if the step does not fit, the floor plan's and why."""


class Rehearsal:
    """An attempt that plans every graph through the backend, all at once."""

    traced_layers = None

    def __init__(self, workload: Workload, setup: Setup, progress: Progress) -> None:
        self._workload, self._setup, self._progress = workload, setup, progress
        self._floors: list[Planned] = []
        self.run = DryRun(setup, self._partition)
        if setup.spec.remat.policy == "peak":
            self.chosen = self.outcome = self._with_floor()
        else:
            self.chosen = self.outcome = self.run.report(workload), None
        self.room, self.floor = self.run.tracker.figures().room, self.outcome[0].floor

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
            refusal = str(error)
        else:
            return _down_to(self._lowest_given(report), report), None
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


class Sketch:
    """An attempt that solves problems on demand. It is usable only if it has `problems`."""

    def __init__(self, workload: Workload, setup: Setup, stack: Stack | None) -> None:
        self.problems: list[Problem] = []
        """The whole model's problem, for each variant of the graph."""
        self._aim, self._searches = Aim("min"), dict[Any, Any]()
        self._refusal: BudgetError | None = None
        self._is_traced, self.run = False, DryRun(setup, self._describe)
        self.traced_layers = (stack.traced, stack.layers) if stack else None
        model, tracker = workload.model, self.run.tracker
        tracker.note([*model.parameters(), *model.buffers()], is_whole=True)
        try:
            with shortened(model, stack) if stack else nullcontext():
                self.run.settle(workload)
        except Exception as error:  # If the whole model fails too, its rehearsal says why.
            if stack and not self._is_traced:
                raise UnrepeatableError("the model does not run with fewer") from error
        self.problems = [deepened(each, stack) if stack else each for each in self.problems]
        self.room = 0 if self._refusal else tracker.figures().room

    @cached_property
    def floor(self) -> int:
        """The floor of the most tiled variant, until `outcome` replaces it with that of all."""
        return self._plan(Aim("min"), self.problems[-1:]).predicted_peak

    @cached_property
    def chosen(self) -> Outcome:
        """The outcome without its floor, which would take a search of every variant."""
        refusal, report = self._refusal, self.run.backend.report()
        try:
            graph = self._plan(self._aim, self.problems)
        except BudgetError as error:
            graph, refusal = self._lowest, self.run.tracker.restated(error)
        budget, peak = graph.budget if refusal is None else self.room, graph.predicted_peak
        if budget and refusal is None:
            budget = max(budget - report.footprint.outside_budget(self._aim.beside), peak)
        report = replace(report, budget=budget, predicted_peak=peak, graphs=(graph,))
        return report, str(refusal) if refusal else None

    @cached_property
    def outcome(self) -> Outcome:
        report, refusal = self.chosen
        self.floor = self._lowest.predicted_peak
        budget = self.floor + report.footprint.accumulated
        return _down_to(replace(report, budget=budget, graphs=(self._lowest,)), report), refusal

    def _describe(self, analysis: Analysis, request: Request) -> NoReturn:
        """Stands in for `partition`: keeps the graph's problems, and ends the dry run."""
        aim: Aim | None = self._aim
        try:
            aim = _whole_aim(analysis, request)
        except BudgetError as error:
            self._refusal = error.with_traceback(None)
        if aim and not analysis.variants.traced.problem.symbols:
            self._aim, self.problems = aim, describe(analysis, request)
        self._settings, self._is_traced = analysis.settings, True
        raise RuntimeError("The graph has been described, and is not to be compiled.")

    @cached_property
    def _lowest(self) -> GraphReport:
        return self._plan(Aim("min"), self.problems)

    def _plan(self, aim: Aim, problems: list[Problem]) -> GraphReport:
        start = time.perf_counter()
        plan = solve(map(Variant, problems), aim, self._settings, self._searches)
        return explain(problems[plan.variant], plan, planning_seconds=time.perf_counter() - start)


Attempt = Rehearsal | Sketch


def attempt_for(workload: Workload, setup: Setup, progress: Progress) -> Attempt:
    """Returns a sketch if the spec allows one and the step is one graph of fixed sizes."""
    remat = setup.spec.remat
    is_plain = remat.policy == "peak" and setup.spec.runtime.kind == "direct"
    if not (setup.card and is_plain and remat.limit) or remat.max_sizes:
        return Rehearsal(workload, setup, progress)
    stack = stack_of(workload.model) if workload.batches else None
    try:
        sketch = Sketch(workload, setup, stack)
    except UnrepeatableError as reason:
        progress(f"Tracing every layer, since {reason}")
        sketch = Sketch(workload, setup, None)
    return sketch if sketch.problems else Rehearsal(workload, setup, progress)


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
    if len(graphs) == len(lowest.graphs) == 1 and floor is not None:
        (low,) = lowest.graphs
        above = [plan for plan in low.frontier if plan.peak > floor and plan.cost < low.cost]
        frontier = (*above, replace(low.frontier[-1], peak=floor, cost=low.cost))
        graphs = (replace(graphs[0], floor=floor, frontier=frontier),)
    return replace(report, floor=floor, graphs=graphs)
