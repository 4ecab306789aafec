"""Shares one budget out among the graphs of a step.

A graph that is the whole step is planned for the whole budget. Any other starts on its floor plan.
Once a step has shown the order of calls, the budget is shared out, and the graphs whose share buys
a faster plan are compiled again.
"""

import warnings
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

import tightfit_remat as remat
from tightfit_step._budget import Aim, Budget, Overhead, spell_size
from tightfit_step._devices import Devices
from tightfit_step._graph import PlannedGraph
from tightfit_step._job import Job
from tightfit_step._parts import Parts
from tightfit_step._room import Fate, Terms
from tightfit_step._uncompiled import Stretch

Path = tuple[Hashable, ...]
"""The keys of the graphs that a step calls, in order."""

_WORTH_COMPILING = 0.002
"""The least share of a graph's cost that a second compilation must save."""


@dataclass(frozen=True)
class Totals:
    calls: tuple[PlannedGraph, ...] = ()
    budget: int | None = None
    peak: int = 0
    uncompiled: int = 0
    outside: int = 0
    """What uncompiled code holds, with its temporaries."""


class Shares:
    """The part of a ledger that says what each graph is planned for."""

    def __init__(self, budget: Budget | None, job: Job) -> None:
        self._budget, self.job = budget, job
        self.overhead = Overhead()
        """Enough for every graph that has been entered."""
        self.room = self.job.room()
        self._terms = Terms(self.room)
        """Those of the graphs that share the running step."""
        self._earlier: list[Terms] = []
        self._refused: Counter[Path] = Counter()
        """The paths that outgrew other paths' shares, and have not run to their end since."""
        self._may_round_up = True

    @property
    def bytes(self) -> int | None:
        """The most that the step may hold, unless that depends on its own size."""
        return self.room.most

    def open(self) -> None:
        """Before a training step: reads its room, and finds the plans that suit it."""
        if (room := self.job.room()) is self.room:
            return
        self.room = room
        latest_first = reversed(self._earlier)
        earlier = sorted(latest_first, key=lambda each: each.room.fate.adds)
        terms = next((each for each in earlier if each.suit(room)), None)
        if terms is None and not self._terms.peak and self._terms.room.fate == room.fate:
            terms, self._terms.room = self._terms, room
        self._terms = terms or Terms(room)

    def update(self) -> None:
        """In the middle of a step, when more is known of the job."""
        self.room = self.job.room()
        if not self._terms.peak:
            self._terms.room = self.room

    def fate(self, is_whole: bool) -> Fate:
        """What a graph that is compiled now may count on."""
        return (self.room if is_whole else self._terms.room).fate

    def terms_of(self, plan: remat.Plan, overhead: Overhead, is_whole: bool) -> Terms:
        if not is_whole:
            return self._terms
        return Terms(self.room, overhead.gross(plan.peak), plan.cost <= plan.options[0].cost)

    def is_current(self, graph: PlannedGraph) -> bool:
        if graph.terms is None:
            return True
        return graph.terms.suit(self.room) if graph.is_whole else graph.terms is self._terms

    def why_not(self, graph: PlannedGraph) -> str:
        """In the user's words, for a plan that is not the one to run."""
        if graph.is_stale or graph.terms is None:
            return "the graph has got its share of the budget"
        if graph.terms.room.fate != self.room.fate:
            adds = self.room.fate.adds
            return "gradients are being accumulated" if adds else "gradients are used another way"
        return (
            f"the step now has {spell_size(self.room.aim)}, not {spell_size(graph.terms.room.aim)}"
        )

    def aim(self, key: Hashable, devices: Devices, overhead: Overhead, *, is_whole: bool) -> Aim:
        """How much memory the graph of this key is to be planned for."""
        if self._budget is None:
            return Aim()
        self.job.reach(devices)
        self.update()
        room = self.room
        if not is_whole:
            return self._terms.aims.get(key, Aim("min", most_held=0))
        if self._budget.kind == "min":
            return Aim("min", beside=room.beside)
        if room.most is None:
            return Aim(fraction=self._budget.value, beside=room.beside)
        most = overhead.allowance(room.most)
        return Aim(most, beside=most - overhead.allowance(room.aim))

    def _alone(self, graph: PlannedGraph) -> Totals:
        peak, planned_for = self.overhead.gross(graph.peak), graph.plan.budget
        budget = self.bytes or (planned_for and self.overhead.gross(planned_for))
        if self._budget and self._budget.kind == "min":
            budget = peak + self.room.beside
        elif budget and peak > budget and graph.hooks:
            _warn_of_overrun(peak, budget, "Its gradient hooks take memory that no plan can lower.")
        self.job.check(peak)
        return Totals((graph,), budget, peak)

    def _settle(self, calls: tuple[PlannedGraph, ...], stretches: list[Stretch]) -> Totals:
        parts = Parts(calls, stretches)
        planned, keys = parts.graphs, parts.keys
        peak = parts.peak([graph.running for graph in planned])
        totals = Totals(calls, self.bytes, self.overhead.gross(peak), parts.uncompiled)
        terms, beside = self._terms, self.room.beside
        if not terms.peak:
            self._earlier.append(terms)
        terms.peak = max(terms.peak, totals.peak, 1)
        if self._budget is None:
            return totals
        if self._budget.kind == "min":
            return replace(totals, budget=totals.peak + beside)
        if self._awaits_another(path_of(calls)) and totals.peak <= (self.bytes or 0):
            return totals
        budget = self.bytes
        fastest = self.overhead.gross(parts.peak([graph.frontier()[0] for graph in planned]))
        if budget is None:
            budget = int(self._budget.value * (fastest + beside))
        aim = max(budget - beside, 0)
        terms.is_fastest &= fastest <= aim
        options = [self._options(graph) for graph in planned]
        try:
            shares = parts.share(options, max(self.overhead.allowance(aim), min(peak, aim)))
        except remat.BudgetError as error:
            if totals.peak <= budget:  # The search found nothing as good as what is running.
                for graph in (graph for graph in calls if graph.awaited):
                    graph.is_stale, graph.awaited = False, None
                    terms.aims[graph.key] = Aim(graph.plan.peak, most_held=graph.plan.held)
                self.job.check(totals.peak)
                return replace(totals, budget=budget)
            if self._may_fit_unrounded(parts, stretches[-1].growth, budget):
                self._stop_rounding_up(planned)
                sequel = "Its plans are for a larger batch. The next are made for its own size."
                _warn_of_overrun(totals.peak, budget, sequel)
                return replace(totals, budget=budget)
            # A first step runs on the floor plans, so a budget that is given back must fit those.
            is_shared = any(key in terms.aims for key in keys)
            floor = self.overhead.gross(error.floor) if is_shared else totals.peak
            held = f"Code that Dynamo did not compile holds {totals.uncompiled} bytes of that."
            remedy = f"Give it a budget of {floor} bytes."
            raise self.job.restated(
                remat.BudgetError(f"{error}\n{held}\n{remedy}", floor)
            ) from None
        terms.peak = max(terms.peak, self.overhead.gross(shares.peak))
        if totals.peak > budget:
            _warn_of_overrun(totals.peak, budget, "Its graphs are planned again for the next.")
        for graph in calls:
            index = keys.index(graph.key)
            chosen, room = options[index][shares.chosen[index]], shares.room[index]
            terms.aims[graph.key] = Aim(max(room - graph.unplanned, 0), most_held=chosen.held)
            is_over = graph.peak > room or graph.plan.held > chosen.held
            graph.is_stale = is_over or chosen.cost < graph.plan.cost * (1 - _WORTH_COMPILING)
            graph.awaited = chosen if graph.is_stale else None
        return replace(totals, budget=budget)

    def _may_fit_unrounded(self, parts: Parts, growth: float, budget: int) -> bool:
        """It takes all of each plan to shrink with the batch, so it proves no fit."""
        running = (graph.running for graph in parts.graphs)
        shrunk = [remat.Option(int(o.peak / growth), int(o.held / growth), 0) for o in running]
        return self._may_round_up and self.overhead.gross(parts.peak(shrunk)) <= budget

    def _stop_rounding_up(self, graphs: Iterable[PlannedGraph]) -> None:
        """The next plans are made for their own sizes."""
        self._may_round_up = False
        for graph in (graph for graph in graphs if graph.tops):
            graph.is_stale = True
            self._terms.aims.pop(graph.key, None)

    def _awaits_another(self, path: Path) -> bool:
        """A path refused twice comes back, so sharing out without it would refuse it for ever."""
        for start in [start for start in self._refused if path[: len(start)] == start]:
            del self._refused[start]
        return any(times > 1 for times in self._refused.values())

    def _options(self, graph: PlannedGraph) -> list[remat.Option]:
        """A graph that has a share may only shrink, so that the steps seen before still fit."""
        running = graph.running
        options = [running, *graph.frontier()]
        if graph.key not in self._terms.aims:
            return options
        shares = [running, graph.awaited] if graph.awaited else [running]
        return [o for o in options if any(o.peak <= s.peak and o.held <= s.held for s in shares)]

    def _back_to_floors(self, calls: Sequence[PlannedGraph]) -> bool:
        """A refused step may fit on those when it is repeated. False if it is on them already."""
        loose, path = [e for e in calls if e.plan.cost != e.plan.options[-1].cost], path_of(calls)
        for each in loose:
            each.is_stale = True
            self._terms.aims.pop(each.key, None)
        if loose:
            self._refused[path] += 1
        else:  # It can never fit, so nothing waits for it.
            self._refused = Counter({p: n for p, n in self._refused.items() if p != path[: len(p)]})
        return bool(loose)


def path_of(calls: Sequence[PlannedGraph]) -> Path:
    return tuple(graph.key for graph in calls)


def _warn_of_overrun(peak: int, budget: int, sequel: str) -> None:
    warnings.warn(
        f"This step may hold {peak} bytes, which is over the budget of {spell_size(budget)}. "
        f"{sequel}",
        stacklevel=1,
    )
