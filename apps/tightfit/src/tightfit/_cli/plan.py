"""Answers whether a workload will fit, at what cost, and up to what size, without allocating it."""

import math
from collections.abc import Iterator
from dataclasses import replace

import tightfit
from tightfit._cli.attempt import Attempt, Rehearsal
from tightfit._cli.dry_run import DryRun, Setup
from tightfit._cli.foresight import Foresight
from tightfit._cli.gpus import Gpu
from tightfit._cli.node import hold_gradients
from tightfit._cli.optimizer import build_optimizer
from tightfit._cli.options import Node, OptionError, Training
from tightfit._cli.results import Forecast, Found, Price, Progress
from tightfit._cli.search import largest_fitting, next_size, rounded
from tightfit._spec.model import PipelineSpec, with_remat
from tightfit_graph import Card
from tightfit_measure import Workload
from tightfit_report import format_size
from tightfit_step import local_bytes

_HEADROOM = 0.12
"""The spare memory required on a GPU that is not here, as a share of the floor less gradients.
Inductor's real buffers decide there, and on the null GPU they were up to 9% above the simulated."""
_FIRST = {"length": 4096, "batch": 4}
_LEAST = {"length": 16, "batch": 1}
_PRICED = (1 / 8, 1 / 2)
"""The fractions of the largest size for which the cost is also shown."""
_NEAR = 1.5
"""The cost table reuses a size that was already tried, if it is within this factor."""


class Forecaster:
    """Plans a workload under `shapes_only`. It sets the model's gradients as `training` says."""

    def __init__(
        self,
        workload: Workload,
        spec: PipelineSpec,
        training: Training,
        gpu: Gpu | None,
        node: Node,
        progress: Progress,
    ) -> None:
        self._workload, self._spec, self._training = workload, spec, training
        self._gpu, self._node, self._progress = gpu, node, progress
        parameters = list(workload.model.parameters())  # also those of uncompiled code
        trained = [each for each in parameters if each.requires_grad]
        self._bytes, self._trained = (sum(map(local_bytes, x)) for x in (parameters, trained))
        optimizer, on_card = None, bool(gpu) or workload.device.type == "cuda"
        if training.optimizer:
            optimizer = build_optimizer(training.optimizer, workload.model, on_card, False)
        if optimizer and training.step_in_backward:
            tightfit.step_in_backward(optimizer)
        # Plan a later micro-batch, which holds the earlier ones' gradients on top of its own step.
        if training.accumulate > 1:
            hold_gradients(workload.model)
        # `auto` reads the free memory, from which the parameters have not been allocated.
        spec = with_remat(spec, reserve=spec.remat.reserve + self._bytes)
        self._setup = Setup(spec, optimizer, _card(gpu) if gpu else None, training.accumulate)
        self._may_chain = True
        self._chain: DryRun | None = None
        """The dry run that serves every size of a search, if the step is a chain."""

    def forecast(self) -> Forecast:
        """Returns the forecast. If the budget is too low, that has the floor plan and says why."""
        self._progress("Tracing and planning")
        return self._forecast(Rehearsal(self._workload, self._setup, self._progress), None)

    def find(self, what: str) -> Forecast:
        """Returns the forecast for the largest size that fits, or else for the smallest tried."""
        batches = self._workload.batches
        assert batches is not None
        if what == "length" and batches.length is None:
            raise OptionError(
                f"{self._workload.name} reads images, which have no length. Use --find batch."
            )
        self._setup = replace(self._setup, may_move_weights=False)
        most = batches.longest if what == "length" else None
        attempts, best = self._search(what, most)
        sizes = {"length": batches.length, "batch": batches.rows} | {what: best}
        if best is None:
            found = Found(what, **sizes, limit="memory", costs=())
            return self._forecast(attempts[min(attempts)], found)
        costs = tuple(self._prices(what, attempts, best))
        found = Found(what, **sizes, limit="model" if best == most else "memory", costs=costs)
        return self._forecast(attempts[best], found)

    def _search(self, what: str, most: int | None) -> tuple[dict[int, Attempt], int | None]:
        attempts, shares = dict[int, Attempt](), dict[int, float]()
        first = min(_FIRST[what], most or _FIRST[what])
        attempt = attempts[first] = self._attempt_at(what, first)
        size: int | None = first
        if isinstance(attempt, Foresight):  # Its floor takes a search for tiles at each new scale.
            guess = rounded(max(first / attempt.rough_share, _LEAST[what]))
            size = min(guess, most or guess)
        searched = set[int]()
        while True:
            best = largest_fitting(shares)
            if size:
                attempts[size] = attempts.get(size) or self._attempt_at(what, size)
                shares[size] = self._share(attempts[size])
            elif best and best not in searched and isinstance(attempts[best], Foresight):
                searched.add(best)
                attempts[best] = self._attempt_at(what, best, is_exact=True)
                shares[best] = self._share(attempts[best])
            elif best and self._broken(attempts[best]):
                shares[best] = max(self._share(attempts[best]), math.nextafter(1, 2))
            else:
                return attempts, best
            if not (size := next_size(shares, _LEAST[what], most)):
                self._progress("Planning the answer")

    def _prices(self, what: str, attempts: dict[int, Attempt], best: int) -> Iterator[Price]:
        sizes = {best}
        for wanted in (rounded(max(share * best, min(_LEAST[what], best))) for share in _PRICED):
            near = (size for size in attempts if wanted / _NEAR <= size <= wanted * _NEAR)
            sizes.add(min(near, default=wanted))
        for size in sorted(sizes):
            attempt = attempts.get(size) or self._attempt_at(what, size)
            self._progress(f"Pricing {what} {size:,}")
            report, _ = attempt.chosen
            if report.predicted_peak <= (attempt.room or 0):
                peaks = report.predicted_peak, report.device_peak
                yield Price(size, *peaks, report.extra_compute, attempt.cost)

    def _attempt_at(self, what: str, size: int, is_exact: bool = False) -> Attempt:
        self._progress(f"Trying {what} {size:,}")
        batches = self._workload.batches
        assert batches is not None
        sides = (batches.rows, size) if what == "length" else (size, batches.length)
        workload = self._workload.resized(*sides)
        if self._chain and self._chain.record(workload):
            return Foresight(self._chain, is_exact)
        attempt = Rehearsal(workload, self._setup, self._progress)
        self._may_chain = self._may_chain and attempt.run.record(workload)
        self._chain = attempt.run if self._may_chain else None
        return Foresight(self._chain) if self._chain else attempt

    def _share(self, attempt: Attempt) -> float:
        """Returns the attempt's need as a share of its room. It fits if that is at most 1."""
        if not (attempt.room and attempt.floor):
            return math.inf
        return (attempt.floor + self._headroom(attempt.floor)) / attempt.room

    def _headroom(self, floor: int) -> int:
        is_dropped = self._training.accumulate > 1 or self._training.step_in_backward
        gradients = 0 if is_dropped else self._trained
        return int(_HEADROOM * max(floor - gradients, _HEADROOM * floor)) if self._gpu else 0

    def _broken(self, attempt: Attempt) -> list[str]:
        (_, refusal), floor, room = attempt.outcome, attempt.floor, attempt.room
        if not (self._gpu and floor and room and self._share(attempt) > 1):
            return [refusal] if refusal else []
        spare = f"a simulated GPU must have {format_size(self._headroom(floor))} to spare"
        if refusal:
            return [f"{refusal}\nBeyond that, {spare}."]
        return [
            f"This is too close to promise: the step needs {format_size(floor)} and has "
            f"{format_size(room)}, but {spare}. Give it more memory, or lower the batch size."
        ]

    def _forecast(self, attempt: Attempt, found: Found | None) -> Forecast:
        report, _ = attempt.outcome
        return Forecast(
            workload=self._workload.name,
            device="cuda" if self._gpu else str(self._workload.device),
            gpu=self._gpu.name if self._gpu else None,
            node=self._node,
            spec=self._spec.model_dump(mode="json"),
            training=self._training,
            workspace="measured" if attempt.run.probed else "estimated",
            broken=self._broken(attempt),
            found=found,
            report=replace(report, parameter_bytes=self._bytes, trained_bytes=self._trained),
        )


def _card(gpu: Gpu) -> Card:
    rates = gpu.teraflops * 1e12, gpu.half_teraflops * 1e12, gpu.gigabytes_a_second * 1e9
    return Card.nominal(gpu.name, *rates, gpu.blas_workspace, gpu.link)
