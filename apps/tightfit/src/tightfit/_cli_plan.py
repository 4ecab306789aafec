"""Answers whether a workload will fit, and at what cost, without allocating it."""

from dataclasses import replace

from tightfit._cli_pipeline import at_floor, compiler_refusals
from tightfit._cli_results import Forecast, Progress
from tightfit._dry_run import DryBackend, dry_run
from tightfit._report import Parameters
from tightfit._spec import PipelineSpec, SpecError
from tightfit_measure import Workload, WorkloadError
from tightfit_remat import BudgetError
from tightfit_report import Report


def forecast(workload: Workload, spec: PipelineSpec, progress: Progress) -> Forecast:
    """Call it under `shapes_only`. A budget that is too low gets the floor plan, and a refusal."""
    budget, broken = spec.remat.budget, []
    with compiler_refusals():
        backend = DryBackend(spec)
        progress("Tracing and planning")
        try:
            report = _planned(workload, backend)
        except BudgetError as error:
            broken.append(str(error))
        if spec.remat.policy == "peak":
            lowest = report if budget and budget.kind == "min" else None
            if lowest is None:
                progress("Finding the floor")
                lowest = _planned(workload, DryBackend(at_floor(spec)))
            if broken:
                report = replace(lowest, budget=backend.ledger.bytes)
            report = _down_to(lowest, report)

    parameters = Parameters()
    parameters.note(workload.model.parameters())  # with those that only uncompiled code reads
    return Forecast(
        workload=workload.name,
        device=str(workload.device),
        spec=spec.model_dump(mode="json"),
        workspace="measured" if backend.probed else "estimated",
        broken=broken,
        report=replace(
            report, parameter_bytes=parameters.bytes, trained_bytes=parameters.trained_bytes
        ),
    )


def _planned(workload: Workload, backend: DryBackend) -> Report:
    try:
        dry_run(workload, backend)
    except (BudgetError, SpecError, WorkloadError):
        raise
    except Exception:
        with workload.blamed():
            workload.forward(workload.loss_function())
        raise
    report = backend.report()
    if not report.graphs:
        raise WorkloadError(
            f"Dynamo compiled no part of {workload.name} that needs a gradient, so there is "
            "nothing to plan. TORCH_LOGS=graph_breaks says why."
        )
    return report


def _down_to(lowest: Report, report: Report) -> Report:
    """`report` with the whole frontier: under a loose budget, rewrites were never looked at."""
    graphs = report.graphs
    if len(graphs) == len(lowest.graphs) == 1:
        graphs = (
            replace(graphs[0], floor=lowest.graphs[0].floor, frontier=lowest.graphs[0].frontier),
        )
    return replace(report, floor=lowest.budget, graphs=graphs)
