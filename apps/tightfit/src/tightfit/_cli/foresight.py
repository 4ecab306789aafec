"""Plans a step that runs as a chain, by asking the chain's planner about a recorded forward.

The forward runs on plans that are ready, whatever memory they would take, so it is never refused
and needs no search. It shows the links, their sizes and what the code between them holds.
"""

from dataclasses import replace
from functools import cached_property

from tightfit._backend.chain.links import LinkGraph
from tightfit._cli.dry_run import DryRun
from tightfit._cli.results import Outcome
from tightfit_chain import Decision, Target, too_large
from tightfit_remat import fastest_chain
from tightfit_report import Report

_WORKING = 24
"""A block is taken to need about this many times its input while it runs on its smallest plan."""


class Foresight:
    """An attempt under a total, made from the chain that a dry run has just recorded.

    If it `is_exact`, plans are searched at its own sizes. If not, a near size's plans are priced.
    """

    def __init__(self, run: DryRun, is_exact: bool = False) -> None:
        job = run.backend.chain.job
        assert job.latest is not None
        self.run, self._job, self._latest = run, job, job.latest
        self._figures, self._target = run.tracker.figures(), job.target
        self._step = replace(job.latest.decision.situation, ran=())
        self.room = self._figures.room
        for visit in self._step.visits if is_exact else ():
            if isinstance(visit.subject, LinkGraph):
                visit.subject.search_at(visit.sizes, self._target.aim)

    @property
    def rough_share(self) -> float:
        """A guess, with no search, of the floor as a share of the room."""
        inputs = [visit.volume for visit in self._step.visits]
        return max(sum(inputs), _WORKING * max(inputs), 1) / max(self.room or 0, 1)

    @property
    def floor(self) -> int:
        return self._lowest.plan.peak

    @property
    def cost(self) -> float:
        """The cost of the chosen plan, as a multiple of the fastest one's."""
        fastest = fastest_chain(self._job.planner.offered(self._step, self._target.aim)).cost
        return self._decision.plan.cost / fastest if fastest else 1.0

    @cached_property
    def chosen(self) -> Outcome:
        """The outcome without its floor, which would take a search of every tiled variant."""
        decision = self._decision
        peak, budget = decision.plan.peak, decision.budget
        if peak <= budget:
            return self._report(decision, max(decision.aim, peak)), None
        error = too_large(self._lowest, self._lowest.plan.peak, budget)
        return self._report(self._lowest, budget), str(self.run.tracker.restated(error))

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

    def _report(self, decision: Decision, budget: int) -> Report:
        peak = decision.plan.peak
        self._job.latest = self._latest._replace(decision=decision, peak=peak, forward_peaks=())
        report, footprint = self.run.backend.report(), self._figures.footprint
        return replace(report, budget=budget, predicted_peak=peak, footprint=footprint)
