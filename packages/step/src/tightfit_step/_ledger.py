"""One budget for all the graphs of a step.

A graph that is the whole step is planned for the whole budget. Any other starts on its floor plan.
Once a step has shown the order of calls, the budget is shared out, and the graphs whose share buys
a faster plan are compiled again. The uncompiled code between them is measured from the first step,
and the budget is shared out anew if that takes more than was estimated.
"""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import tightfit_remat as remat
from tightfit_step import _torch
from tightfit_step._budget import Aim, Budget, Overhead, spell_size
from tightfit_step._devices import Devices
from tightfit_step._gap import Gap
from tightfit_step._graph import PlannedGraph
from tightfit_step._job import Job
from tightfit_step._meter import Meter
from tightfit_step._parameters import is_dropped
from tightfit_step._parts import Parts
from tightfit_step._room import Fate, Terms
from tightfit_step._uncompiled import Stretch, Walker

Path = tuple[Hashable, ...]
"""The keys of the graphs that a step calls, in order."""

_WORTH_COMPILING = 0.002
"""The least share of a graph's cost that a second compilation must save."""
_WORTH_A_WARNING = 0.25
"""The share of the peak that uncompiled code may hold before the user is told."""


@dataclass(frozen=True)
class Totals:
    calls: tuple[PlannedGraph, ...] = ()
    budget: int | None = None
    peak: int = 0
    uncompiled: int = 0
    outside: int = 0
    """What uncompiled code holds, with its temporaries."""


@dataclass(slots=True)
class _Step:
    arguments: object = ()
    walker: Walker | None = None
    calls: list[PlannedGraph] = field(default_factory=list)
    held: int = 0
    stretches: list[Stretch] = field(default_factory=list)
    is_measured: bool = False
    is_repeat: bool = False

    def watch(self) -> Walker:
        self.walker = self.walker or Walker(self.arguments)
        return self.walker


class Ledger:
    """The arguments are those of its `Job`."""

    def __init__(
        self, budget: Budget | None, reserve: int = 0, arena: Callable[[], int] | None = None
    ) -> None:
        self._budget, self.job = budget, Job(budget, reserve, arena)
        self.overhead = Overhead()
        """Enough for every graph that has been entered."""
        self.room = self.job.room()
        self._terms = Terms(self.room)
        """Those of the graphs that share the running step."""
        self._earlier: list[Terms] = []
        self.latest = Totals(budget=self.bytes)
        self._known: dict[tuple[PlannedGraph, ...], Totals] = {}
        self._refused: Counter[Path] = Counter()
        """The paths that outgrew other paths' shares, and have not run to their end since."""
        self._measured: dict[Path, tuple[int, Walker]] = {}
        """For each path: the estimate of its uncompiled code then, and what has measured it."""
        self.wants_measuring = False
        """Whether the next step should be given a meter."""
        self.gap = Gap()
        """It is open from the end of a step that was measured until its backward."""
        self._may_round_up = True
        self._is_watching = True
        self._step = _Step()

    @property
    def bytes(self) -> int | None:
        """The most that the step may hold, unless that depends on its own size."""
        return self.room.most

    @property
    def budget(self) -> int | None:
        """That of the latest step."""
        if self.job.is_whole_device and self.room.most is not None:
            return max(self.room.aim, min(self.latest.peak, self.room.most))
        return self.latest.budget

    @property
    def has_calls(self) -> bool:
        return bool(self._step.calls)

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

    def ceiling(self, is_whole: bool) -> float:
        """The peak up to which a graph may be planned for larger sizes than it has now.

        Half is left for the graphs that may follow it.
        """
        if self.bytes is None:
            return math.inf
        if is_whole:
            return self.bytes
        is_alone = sum(graph.needs_gradient for graph in self.latest.calls) == 1
        return (self.room.aim - self._step.held) * self._may_round_up / (1 if is_alone else 2)

    def room_for(self, first: PlannedGraph) -> int | None:
        """What a runtime may hold for the graphs of the step that begins with this one."""
        if (budget := self.bytes or self.latest.budget) is None:
            return None
        workspace = max(self.overhead.workspace, first.overhead.workspace)
        return max(1, budget - self.latest.uncompiled - workspace)

    def begin(self, arguments: object = (), meter: Meter | None = None) -> None:
        self._step = _Step(arguments, Walker(arguments) if self._is_watching else None)
        if meter:
            self.measure(meter)

    def should_measure(self, graph: PlannedGraph) -> bool:
        """Whether a step that has no meter needs one from this graph on."""
        return not (graph.is_whole or graph.has_run or self._budget is None)

    def measure(self, meter: Meter) -> None:
        step = self._step
        step.watch().measure(meter, len(step.calls))
        step.is_measured = True

    def repeats(self, graph: PlannedGraph) -> bool:
        """Enters the graph, if it is the whole step as it was last time, which needs no check."""
        if is_same := graph.is_whole and not graph.hooks and self.latest.calls == (graph,):
            self._step.is_repeat = True
        return is_same

    def note_hooks(self, graph: PlannedGraph, size: int) -> None:
        """Before `enter`, if what the graph's gradient hooks take has changed."""
        graph.hooks, self._is_watching = size, True
        self._forget(graph)

    def enter(
        self, graph: PlannedGraph, inputs: Sequence[Any], static: Collection[int] = ()
    ) -> None:
        """Before each forward. Raises if the graph cannot fit beside what is already held.

        `static` are the positions of the inputs that outlast the step.
        """
        step = self._step
        if not graph.has_run:
            self.overhead |= graph.overhead
        if not graph.is_whole and (self._is_watching or step.walker or not graph.has_run):
            step.stretches += [Stretch()] * (len(step.calls) - len(step.stretches))
            step.watch().growth = max(step.watch().growth, graph.growth(inputs))
            passing = [x for i, x in enumerate(inputs) if i not in static]
            step.stretches.append(step.watch().reach(passing))
            self._note_lingering(graph, inputs, step.watch().leaves)
            step.held += step.stretches[-1].held
        if self.bytes is not None and step.held + graph.peak > self.bytes:
            self._refuse(graph, self.bytes)
        step.calls.append(graph)
        step.held += graph.plan.held
        graph.has_run = True

    def leave(self, outputs: Sequence[Any]) -> None:
        if self._step.walker:
            self._step.walker.exclude(outputs)

    def end(self, results: object = ()) -> None:
        """After the last forward, and before any backward."""
        if self._step.is_repeat:
            self._step.arguments = self._step.walker = None
            self._step.is_repeat = False
            return
        step, calls = self._step, tuple(self._step.calls)
        self._step = _Step()
        if calls and calls[0].is_whole:
            self._is_watching = False
            self.latest = self._known.get(calls) or self._alone(calls[0])
        elif calls and not step.walker:
            known = self._known.get(calls)
            self.latest, self._is_watching = known or self.latest, known is None
        else:
            stretches, path = [*step.stretches, step.watch().reach(results)], _path(calls)
            estimate = _outside(stretches)
            if not estimate and not any(call.needs_gradient for call in calls):
                return  # Nothing in it needs a gradient.
            # Uncompiled code may grow with no graph changing, so it is read again in every step.
            self._is_watching = estimate > 0
            if step.is_measured:
                if path in self._measured:
                    step.watch().earlier = self._measured[path][1].measured(stretches)
                # A step that was not given its meter got it late, and the next reads all.
                self._measured[path] = estimate if self.wants_measuring else -1, step.watch()
                step.watch().on_backward = partial(self._review_measured, calls, stretches)
            is_new = path not in self._measured or estimate > self._measured[path][0]
            self.wants_measuring = is_new and self._budget is not None
            self._review(calls, stretches)
            if step.is_measured and stretches[-1].scratch:  # Its autograd nodes will close it.
                self.gap = step.watch().gap = Gap()
                self.gap.open()

    def _forget(self, graph: PlannedGraph) -> None:
        self._known = {calls: known for calls, known in self._known.items() if graph not in calls}

    def _note_lingering(self, graph: PlannedGraph, inputs: Sequence[Any], read: set[int]) -> None:
        """Autograd keeps a gradient until all the terms of it have come."""
        weights, fate = (inputs[i] for i in graph.dropped), self._terms.room.fate
        staying = (each for each in weights if id(each) in read or not is_dropped(each, fate))
        if (size := sum(map(_torch.local_bytes, staying))) > graph.lingering:
            graph.lingering = size
            self._forget(graph)
        read.update(id(each) for each in inputs if getattr(each, "is_leaf", False))

    def _alone(self, graph: PlannedGraph) -> Totals:
        peak, planned_for = self.overhead.gross(graph.peak), graph.plan.budget
        budget = self.bytes or (planned_for and self.overhead.gross(planned_for))
        if self._budget and self._budget.kind == "min":
            budget = peak + self.room.beside
        elif budget and peak > budget and graph.hooks:
            _warn_of_overrun(peak, budget, "Its gradient hooks take memory that no plan can lower.")
        self.job.check(peak)
        totals = self._known[graph,] = Totals((graph,), budget, peak)
        return totals

    def _review(self, calls: tuple[PlannedGraph, ...], stretches: list[Stretch]) -> None:
        if measured := self._measured.get(_path(calls)):
            stretches = measured[1].measured(stretches)
        known, outside = self._known.get(calls), _outside(stretches)
        if known is None:
            self.update()
        if known is None or outside > known.outside:
            known = self._known[calls] = replace(self._settle(calls, stretches), outside=outside)
            if self._budget and known.uncompiled > _WORTH_A_WARNING * known.peak:
                warnings.warn(
                    f"Code that Dynamo did not compile holds {known.uncompiled} bytes of this "
                    "step, which no plan can lower. TORCH_LOGS=graph_breaks finds it.",
                    stacklevel=1,
                )
        self.latest = known

    def _review_measured(self, calls: tuple[PlannedGraph, ...], stretches: list[Stretch]) -> None:
        """At the end of a backward, whose gradients a refusal would lose. The next step has it."""
        try:
            self._review(calls, stretches)
        except remat.BudgetError as error:
            self._known.pop(calls, None)
            self._is_watching = True
            warnings.warn(f"The last step went over its budget. {error}", stacklevel=1)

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
        if self._awaits_another(_path(calls)) and totals.peak <= (self.bytes or 0):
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

    def _refuse(self, graph: PlannedGraph, budget: int) -> None:
        """Earlier graphs go back to their floors, on which the step may fit when it is repeated."""
        step, self._step = self._step, _Step()
        self._is_watching = True
        loose = [e for e in (*step.calls, graph) if e.plan.cost != e.plan.options[-1].cost]
        for each in loose:
            each.is_stale = True
            self._terms.aims.pop(each.key, None)
        remedy = 'Raise the budget, use budget="min", or lower the batch size.'
        path = _path([*step.calls, graph])
        if loose:
            self._refused[path] += 1
            remedy = "The step took a new path. Repeat it: it will start from its lowest plans."
        else:  # It can never fit, so nothing waits for it.
            self._refused = Counter({p: n for p, n in self._refused.items() if p != path[: len(p)]})
        if uncompiled := sum(stretch.held for stretch in step.stretches):
            remedy += (
                f" Code that Dynamo did not compile holds {uncompiled} bytes; "
                "TORCH_LOGS=graph_breaks finds it."
            )
        error = remat.BudgetError(
            f"Graph {len(step.calls) + 1} of this step needs {graph.peak} bytes beside the "
            f"{step.held} that are already held, which is over the budget of {spell_size(budget)}. "
            f"Later graphs may need more.\n{remedy}",
            step.held + graph.peak,
        )
        raise self.job.restated(error)


def _path(calls: Sequence[PlannedGraph]) -> Path:
    return tuple(graph.key for graph in calls)


def _outside(stretches: Iterable[Stretch]) -> int:
    return sum(stretch.held + stretch.scratch + stretch.gap for stretch in stretches)


def _warn_of_overrun(peak: int, budget: int, sequel: str) -> None:
    warnings.warn(
        f"This step may hold {peak} bytes, which is over the budget of {spell_size(budget)}. "
        f"{sequel}",
        stacklevel=1,
    )
