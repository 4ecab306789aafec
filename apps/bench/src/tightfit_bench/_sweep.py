"""Measures one workload: the peers first, then tightfit at the budgets that they suggest."""

import platform
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import torch
import typer

import tightfit
from tightfit_measure import Workload, peer_step, read, time_pairs

from . import _results as results
from ._recipes import Step, warmed
from ._results import Failure, Method, Plan, Point, Series
from ._table import MIB
from ._torch import fresh_dynamo


@dataclass(frozen=True)
class _Aim:
    """One budget to give tightfit."""

    setting: str
    budget: int | str | None
    cost: str = "roofline"
    rival: Point | None = None


@dataclass(frozen=True)
class Sweep:
    """One workload under one compiler."""

    workload: Workload
    compiler: str
    cost: str | None
    """The cost model. None uses FLOPs where FLOPs are compared, and roofline elsewhere."""
    pairs: int
    """Alternating pairs of steps behind each time. Zero skips timing."""
    blocks: str = "auto"
    """The spec's `remat.blocks`."""
    _peers: dict[str, Step] = field(default_factory=dict)
    """The peers' steps by label, which later points are timed against."""

    def run(self, dials: Iterable[float]) -> Iterator[Series]:
        """Yield the series after each point, so that the caller can save it as it grows."""
        machine = _machine(self.workload)
        series = Series(workload=self.workload.name, compiler=self.compiler, machine=machine)
        peers: list[tuple[Method, float | None]] = [("uncompiled", None), ("blocks", None)]
        peers += [("stock", dial) for dial in dials]
        with fresh_dynamo():
            for method, dial in peers:
                series = _noted(series, self._peer(method, dial))
                yield series
                if not series.points:  # With no uncompiled step there is nothing to compare with.
                    return
            for aim in _aims(series):
                series = _noted(series, self._ours(aim))
                yield series

    def _peer(self, method: Method, dial: float | None) -> Point | Failure:
        setting = "" if dial is None else f"{dial:g}"
        try:
            step = peer_step(self.workload, method if dial is None else dial, self.compiler)
            point = self._observe(method, setting, step)
        except Exception as error:
            return Failure(method=method, setting=setting, message=_logged(error, self.workload))
        self._peers[point.label] = step
        return point

    def _ours(self, aim: _Aim) -> Point | Failure:
        workload, cost = self.workload, self.cost or aim.cost
        spec = {
            "remat": {"cost": cost, "blocks": self.blocks},
            "compile": {"compiler": self.compiler},
        }
        asked = aim.budget if isinstance(aim.budget, int) else None
        failure = Failure(method="tightfit", setting=aim.setting, budget=asked, message="")
        try:
            loss = tightfit.compile(workload.loss_function(), spec, budget=aim.budget)
            point = self._observe("tightfit", aim.setting, warmed(workload.step(loss)), aim.rival)
        except tightfit.BudgetError as error:
            workload.model.zero_grad(set_to_none=True)
            return replace(failure, message=str(error), floor=error.floor)
        except Exception as error:
            return replace(failure, message=_logged(error, workload))

        report = tightfit.report(loss)
        bound = sum(graph.calls * graph.lower_bound for graph in report.graphs)
        plan = Plan(
            cost_model=cost,
            predicted_peak=report.predicted_peak,
            planning_seconds=sum(graph.planning_seconds for graph in report.graphs),
            cost=sum(graph.calls * graph.cost for graph in report.graphs),
            lower_bound=None if report.chain else bound,
        )
        return replace(point, budget=asked or report.budget, plan=plan)

    def _observe(
        self, method: Method, setting: str, step: Step, rival: Point | None = None
    ) -> Point:
        device = self.workload.device
        reading = read(step, device)
        point = Point(method=method, setting=setting, peak=reading.peak, flops=reading.flops)
        if self.pairs:
            timing = time_pairs(step, self._peers.get("uncompiled", step), device, pairs=self.pairs)
            point = replace(point, seconds=timing.ours, time_vs_uncompiled=timing.ratio)
        if self.pairs and rival:
            duel = time_pairs(step, self._peers[rival.label], device, pairs=self.pairs)
            point = replace(point, rival=rival.label, time_vs_rival=duel.ratio)
        return point


def _aims(series: Series) -> Iterator[_Aim]:
    yield _Aim(results.NO_BUDGET, None, rival=series.find("stock", "1"))
    for divisor in results.DIVISORS:
        budget = series.by("uncompiled")[0].peak // divisor
        yield _Aim(results.fraction(divisor), budget, rival=series.rival_at(budget))
    yield _Aim(results.FLOOR, "min")
    for peer in series.best_peers():
        yield _Aim(results.matching(peer), peer.peak, cost="flops")


def _noted(series: Series, outcome: Point | Failure) -> Series:
    """Logs `outcome`, and returns the series with it."""
    if isinstance(outcome, Point):
        news = f"{outcome.peak / MIB:.1f} MiB, {outcome.flops / 1e9:.1f} GFLOP"
    else:
        news = outcome.message
    typer.echo(f"{series.workload}, {series.compiler}, {outcome.label}: {news}", err=True)
    return series.plus(outcome)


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
