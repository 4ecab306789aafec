"""Measures one workload: the peers first, then tightfit at the budgets that they suggest."""

import dataclasses
import platform
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

import tightfit
from tightfit_measure import Workload, peer_step, read, time_pairs

from . import _results as results
from ._recipes import warmed
from ._results import Failure, Method, Plan, Point, Series
from ._torch import fresh_dynamo

Step = Callable[[], None]


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """The settings of a run."""

    compiler: str
    dials: Sequence[float]
    cost: str | None
    """The cost model. None uses FLOPs where FLOPs are compared, and roofline elsewhere."""
    pairs: int
    """Alternating pairs of steps behind each time. Zero skips timing."""


@dataclass(frozen=True)
class _Aim:
    """One budget to give tightfit."""

    setting: str
    budget: int | str | None
    cost: str = "roofline"
    rival: Point | None = None


def measure(workload: Workload, sweep: Sweep) -> Iterator[Series]:
    """Yield the series after each point, so that the caller can save it as it grows."""
    series = Series(workload=workload.name, compiler=sweep.compiler, machine=_machine(workload))
    peers: list[tuple[Method, float | None]] = [("uncompiled", None), ("blocks", None)]
    peers += [("stock", dial) for dial in sweep.dials]
    steps: dict[str, Step] = {}
    with fresh_dynamo():
        for method, dial in peers:
            series = series.plus(_peer(workload, sweep, method, dial, steps))
            yield series
            if not series.points:  # With no uncompiled step there is nothing to compare with.
                return
        for aim in _aims(series):
            series = series.plus(_ours(workload, sweep, aim, steps))
            yield series


def _aims(series: Series) -> Iterator[_Aim]:
    yield _Aim(results.NO_BUDGET, None, rival=series.find("stock", "1"))
    for divisor in results.DIVISORS:
        budget = series.by("uncompiled")[0].peak // divisor
        yield _Aim(results.fraction(divisor), budget, rival=series.rival_at(budget))
    yield _Aim(results.FLOOR, "min")
    for peer in series.best_peers():
        yield _Aim(results.matching(peer), peer.peak, cost="flops")


def _peer(
    workload: Workload, sweep: Sweep, method: Method, dial: float | None, steps: dict[str, Step]
) -> Point | Failure:
    """Measure a peer, and keep its step in `steps` for later points to be timed against."""
    setting = "" if dial is None else f"{dial:g}"
    try:
        step = peer_step(workload, method if dial is None else dial, sweep.compiler)
        point = _observe(workload, sweep, method, setting, step, steps.get("uncompiled", step))
    except Exception as error:
        return Failure(method=method, setting=setting, message=_logged(error, workload))
    steps[point.label] = step
    return point


def _ours(workload: Workload, sweep: Sweep, aim: _Aim, steps: dict[str, Step]) -> Point | Failure:
    cost = sweep.cost or aim.cost
    spec = {"remat": {"cost": cost}, "compile": {"compiler": sweep.compiler}}
    asked = aim.budget if isinstance(aim.budget, int) else None
    failure = Failure(method="tightfit", setting=aim.setting, budget=asked, message="")
    try:
        loss = tightfit.compile(workload.loss_function(), spec, budget=aim.budget)
        step = warmed(workload.step(loss))
        point = _observe(workload, sweep, "tightfit", aim.setting, step, steps["uncompiled"])
        if aim.rival and sweep.pairs:
            duel = time_pairs(step, steps[aim.rival.label], workload.device, pairs=sweep.pairs)
            point = dataclasses.replace(point, rival=aim.rival.label, time_vs_rival=duel.ratio)
    except tightfit.BudgetError as error:
        workload.model.zero_grad(set_to_none=True)
        return dataclasses.replace(failure, message=str(error), floor=error.floor)
    except Exception as error:
        return dataclasses.replace(failure, message=_logged(error, workload))

    report = tightfit.report(loss)
    plan = Plan(
        cost_model=cost,
        predicted_peak=report.predicted_peak,
        planning_seconds=sum(graph.planning_seconds for graph in report.graphs),
        cost=sum(graph.cost for graph in report.graphs),
        lower_bound=sum(graph.lower_bound for graph in report.graphs),
    )
    return dataclasses.replace(point, budget=asked or report.budget, plan=plan)


def _observe(
    workload: Workload, sweep: Sweep, method: Method, setting: str, step: Step, uncompiled: Step
) -> Point:
    reading = read(step, workload.device)
    point = Point(method=method, setting=setting, peak=reading.peak, flops=reading.flops)
    if not sweep.pairs:
        return point
    timing = time_pairs(step, uncompiled, workload.device, pairs=sweep.pairs)
    return dataclasses.replace(point, seconds=timing.ours, time_vs_uncompiled=timing.ratio)


def _logged(error: Exception, workload: Workload) -> str:
    """Prints and cleans up after a crash, so that a long run can go on. Returns its message."""
    traceback.print_exception(error)
    workload.model.zero_grad(set_to_none=True)
    return f"{type(error).__name__}: {error}"


def _machine(workload: Workload) -> str:
    if workload.device.type == "cuda":
        hardware = torch.cuda.get_device_name(workload.device)
    else:
        hardware = f"{platform.machine()} CPU, {torch.get_num_threads()} thread(s)"
    return f"{hardware}, torch {torch.__version__}"
