"""Plans a step that runs as a chain, by asking the chain's planner about a recorded forward.

The forward runs on plans that are ready, whatever memory they would take, so it is never refused
and needs no search. It shows the links, their sizes and what the code between them holds.
"""

from dataclasses import replace
from functools import cached_property

from tightfit._cli.dry_run import DryRun
from tightfit._cli.results import Outcome
from tightfit_chain import Decision, Target, too_large
from tightfit_remat import fastest_chain
from tightfit_report import Report

_WORKING = 24
"""A block is taken to need about this many times its input while it runs on its smallest plan."""


class Foresight:
    """An attempt that is made from the latest forward of a dry run, which must be a chain's."""

    def __init__(self, run: DryRun) -> None:
        job = run.backend.chain.job
        assert job.latest is not None
        self.run, self._job, self._latest = run, job, job.latest
        self._figures, self._target = run.tracker.figures(), job.target
        self._step = replace(job.latest.decision.situation, ran=())
        self.room = self._figures.room

    @property
    def rough_share(self) -> float:
        """A guess, with no search, of the floor as a share of the room."""
        inputs = [visit.volume for visit in self._step.visits]
        return max(sum(inputs), _WORKING * max(inputs), 1) / max(self.room or 0, 1)

    @property
    def floor(self) -> int:
        """The lowest budget in which the chain fits."""
        held = self._figures.footprint
        return self._lowest.plan.peak + held.accumulated - held.outside_budget(held.accumulated)

    @property
    def cost(self) -> float:
        """The cost of the chosen plan, as a multiple of the fastest one's."""
        fastest = fastest_chain(self._job.planner.offered(self._step, self._target.aim)).cost
        return self._decision.plan.cost / fastest if fastest else 1.0

    @cached_property
    def chosen(self) -> Outcome:
        """The outcome without its floor, which would take a search of every tiled variant."""
        decision, target, figures = self._decision, self._target, self._figures
        peak, budget = decision.plan.peak, decision.budget
        if peak <= budget:
            if figures.footprint.total is not None:
                budget = max(target.aim, peak)
            return self._report(decision, budget), None
        return self._at_floor(), self._refusal(budget)

    def refused(self, why: str) -> Outcome:
        """Returns the outcome of a step that the backend has refused, maybe before its end."""
        is_below = self.room is not None and self.room < self._lowest.plan.peak
        why = self._refusal(self.room) if self.room is not None and is_below else why
        budget = self.room if is_below else None
        return replace(self._at_floor(), budget=budget, floor=self.floor), why

    @cached_property
    def outcome(self) -> Outcome:
        report, refusal = self.chosen
        return replace(report, floor=self.floor), refusal

    @cached_property
    def _decision(self) -> Decision:
        return self._decide(self._target)

    @cached_property
    def _lowest(self) -> Decision:
        return self._decide(Target())

    def _decide(self, target: Target) -> Decision:
        """On this machine's device, the plans are lowered so that the compiler corrects them."""
        planner, room = self._job.planner, self._target.aim
        if self.run.setup.card:
            return planner.foresee(self._step, target, room)
        return planner.decide(self._step, target, room, True, "best")

    def _at_floor(self) -> Report:
        return self._report(self._lowest, self.room)

    def _refusal(self, most: int) -> str:
        return str(self.run.tracker.restated(too_large(self._lowest, self._lowest.plan.peak, most)))

    def _report(self, decision: Decision, budget: int | None) -> Report:
        peak = decision.plan.peak
        self._job.latest = self._latest._replace(decision=decision, peak=peak, forward_peaks=())
        report, footprint = self.run.backend.report(), self._figures.footprint
        return replace(report, budget=budget, predicted_peak=peak, footprint=footprint)
