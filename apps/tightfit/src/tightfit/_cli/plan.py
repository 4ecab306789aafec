"""Answers whether a workload will fit, and at what cost, without allocating it."""

from dataclasses import replace

from tightfit._cli.dry_run import DryRun
from tightfit._cli.pipeline import at_floor, compiler_refusals
from tightfit._cli.results import Forecast, Progress
from tightfit._spec.model import PipelineSpec, SpecError, with_remat
from tightfit_measure import Workload, WorkloadError
from tightfit_remat import BudgetError
from tightfit_report import Report
from tightfit_step import Budget, Parameters


def forecast(workload: Workload, spec: PipelineSpec, progress: Progress) -> Forecast:
    """Call it under `shapes_only`. A budget that is too low gets the floor plan, and a refusal."""
    parameters = Parameters()
    parameters.note(workload.model.parameters())  # with those that only uncompiled code reads
    with compiler_refusals():
        # `auto` reads the free memory, of which the parameters have not yet taken their part.
        run = DryRun(with_remat(spec, reserve=spec.remat.reserve + parameters.bytes))
        report, broken = _with_floor(workload, run, progress)
    return Forecast(
        workload=workload.name,
        device=str(workload.device),
        spec=spec.model_dump(mode="json"),
        workspace="measured" if run.probed else "estimated",
        broken=broken,
        report=replace(
            report, parameter_bytes=parameters.bytes, trained_bytes=parameters.trained_bytes
        ),
    )


def _with_floor(workload: Workload, run: DryRun, progress: Progress) -> tuple[Report, list[str]]:
    """The report of the run's budget or, with the refusal, that of the floor."""

    def lowest() -> Report:
        progress("Finding the floor")
        return _planned(workload, DryRun(at_floor(run.backend.spec)))

    progress("Tracing and planning")
    if run.backend.spec.remat.policy != "peak":
        return _planned(workload, run), []
    try:
        report = _planned(workload, run)
    except BudgetError as error:
        refusal = str(error)
    else:
        is_floor = run.backend.spec.remat.budget == Budget("min")
        return _down_to(report if is_floor else lowest(), report), []
    floor, budget = lowest(), run.backend.ledger.bytes
    is_below = budget is not None and budget < floor.predicted_peak  # or max_sizes was refused
    floor = replace(_down_to(floor, floor), footprint=run.backend.report().footprint)
    return replace(floor, budget=budget if is_below else None), [refusal]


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


def _down_to(lowest: Report, report: Report) -> Report:
    """`report` with the whole frontier: under a loose budget, rewrites were never looked at.

    It ends at the floor that the compiler's own buffers give, which the simulated one may miss.
    """
    graphs, floor = report.graphs, lowest.budget
    if len(graphs) == len(lowest.graphs) == 1 and floor is not None:
        (low,) = lowest.graphs
        above = [plan for plan in low.frontier if plan.peak > floor and plan.cost < low.cost]
        frontier = (*above, replace(low.frontier[-1], peak=floor, cost=low.cost))
        graphs = (replace(graphs[0], floor=floor, frontier=frontier),)
    return replace(report, floor=floor, graphs=graphs)
