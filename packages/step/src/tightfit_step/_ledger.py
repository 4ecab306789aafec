"""One budget for all the graphs of a step.

A graph that is the whole step is planned for the whole budget. Any other starts on its floor plan.
Once a step has shown the order of calls, the budget is shared out, and the graphs whose share buys
a faster plan are compiled again.
"""

import warnings
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

import tightfit_remat as remat
from tightfit_step._budget import Aim, Budget, Overhead, spell_size
from tightfit_step._devices import Devices
from tightfit_step._uncompiled import Stretch, Walker

Path = tuple[Hashable, ...]
"""The keys of the graphs that a step calls, in order."""

_UNLIMITED = 2**62
"""Larger than any memory, with room to add to it in 64 bits."""
_WORTH_COMPILING = 0.002
"""The least share of a graph's cost that a second compilation must save."""
_WORTH_A_WARNING = 0.25
"""The share of the peak that uncompiled code may hold before the user is told."""


@dataclass(eq=False)
class PlannedGraph:
    """One compiled graph of a training step."""

    key: Hashable
    """The same for each compilation of the same graph."""
    plan: remat.Plan
    is_whole: bool = False
    """Whether it is all that its step runs."""
    needs_gradient: bool = True
    gradients: int = 0
    """Bytes of the parameter gradients that it makes."""
    overhead: Overhead = field(default_factory=Overhead)
    waste: int = 0
    """What the plan's peak leaves for the allocator, and no prediction includes."""
    is_stale: bool = False
    has_run: bool = False


@dataclass(frozen=True)
class Totals:
    calls: tuple[PlannedGraph, ...] = ()
    budget: int | None = None
    peak: int = 0
    uncompiled: int = 0
    outside: int = 0
    """What uncompiled code holds, with its temporaries."""


@dataclass
class _Step:
    arguments: object = ()
    walker: Walker | None = None
    calls: list[PlannedGraph] = field(default_factory=list)
    held: int = 0
    stretches: list[Stretch] = field(default_factory=list)

    def watch(self) -> Walker:
        self.walker = self.walker or Walker(self.arguments)
        return self.walker


class Ledger:
    """`reserve` is what an `auto` budget leaves free."""

    def __init__(self, budget: Budget | None, reserve: int = 0) -> None:
        self._budget, self._reserve = budget, reserve
        self.overhead = Overhead()
        """Enough for every graph that has been entered."""
        self.bytes = int(budget.value) if budget and budget.kind == "bytes" else None
        """The budget, unless it depends on the step's own size."""
        self.latest = Totals(budget=self.bytes)
        self._read: set[torch.device] = set()
        self._aims: dict[Hashable, Aim] = {}
        self._known: dict[tuple[PlannedGraph, ...], Totals] = {}
        self._refused: Counter[Path] = Counter()
        """The paths that outgrew other paths' shares, and have not run to their end since."""
        self._is_watching = True
        self._step = _Step()

    @property
    def has_calls(self) -> bool:
        return bool(self._step.calls)

    def aim(self, key: Hashable, devices: Devices, overhead: Overhead, *, is_whole: bool) -> Aim:
        """How much memory the graph of this key is to be planned for."""
        if self._budget is None:
            return Aim()
        if self._budget.kind == "auto" and not devices.each <= self._read:
            self._read |= devices.each
            self.bytes = min(max(devices.usable() - self._reserve, 0), self.bytes or _UNLIMITED)
        if not is_whole:
            return self._aims.get(key, Aim("min", most_held=0))
        if self._budget.kind == "min":
            return Aim("min")
        if self.bytes is None:
            return Aim(fraction=self._budget.value)
        return Aim(overhead.allowance(self.bytes))

    def room_for(self, first: PlannedGraph) -> int | None:
        """What a runtime may hold for the graphs of the step that begins with this one."""
        if (budget := self.bytes or self.latest.budget) is None:
            return None
        workspace = max(self.overhead.workspace, first.overhead.workspace)
        return max(1, budget - self.latest.uncompiled - workspace)

    def begin(self, arguments: object = ()) -> None:
        self._step = _Step(arguments, Walker(arguments) if self._is_watching else None)

    def enter(self, graph: PlannedGraph, inputs: Iterable[Any]) -> None:
        """Before each forward. Raises if the graph cannot fit beside what is already held."""
        step = self._step
        if not graph.has_run:
            self.overhead |= graph.overhead
        if not graph.is_whole and (step.walker or not graph.has_run):
            step.stretches += [Stretch()] * (len(step.calls) - len(step.stretches))
            step.stretches.append(step.watch().reach(list(inputs)))
            step.held += step.stretches[-1].held
        if self.bytes is not None and step.held + graph.plan.peak > self.bytes:
            self._refuse(graph, self.bytes)
        step.calls.append(graph)
        step.held += graph.plan.held
        graph.has_run = True

    def leave(self, outputs: Sequence[Any]) -> None:
        if self._step.walker:
            self._step.walker.exclude(outputs)

    def end(self, results: object = ()) -> None:
        """After the last forward, and before any backward."""
        step, calls = self._step, tuple(self._step.calls)
        self._step = _Step()
        known = self._known.get(calls)
        if calls and calls[0].is_whole:
            plan = calls[0].plan
            budget = self.bytes or (plan.budget and self.overhead.gross(plan.budget))
            self.latest, self._is_watching = (
                Totals(calls, budget, self.overhead.gross(plan.peak)),
                False,
            )
        elif calls and not step.walker:
            self.latest, self._is_watching = known or self.latest, known is None
        else:
            stretches = [*step.stretches, step.watch().reach(results)]
            outside = sum(stretch.held + stretch.scratch for stretch in stretches)
            if not outside and not any(call.needs_gradient for call in calls):
                return  # Nothing in it needs a gradient.
            # Uncompiled code may grow with no graph changing, so it is read again in every step.
            self._is_watching = outside > 0
            if known is None or outside > known.outside:
                known = self._known[calls] = replace(
                    self._settle(calls, stretches), outside=outside
                )
                if self._budget and known.uncompiled > _WORTH_A_WARNING * known.peak:
                    warnings.warn(
                        f"Code that Dynamo did not compile holds {known.uncompiled} bytes of this "
                        "step, which no plan can lower. TORCH_LOGS=graph_breaks finds it.",
                        stacklevel=1,
                    )
            self.latest = known

    def _settle(self, calls: tuple[PlannedGraph, ...], stretches: list[Stretch]) -> Totals:
        if len(calls) > 1:  # With one graph, inputs that need no gradient are the batch.
            stretches = [replace(s, held=s.held + s.constants) for s in stretches]
        graphs = {graph.key: graph for graph in calls}
        planned, keys = list(graphs.values()), list(graphs)
        order: list[remat.Call] = []
        fixed: list[list[remat.Option]] = []
        for call, stretch in zip([*calls, None], stretches, strict=True):
            if stretch.held or stretch.scratch:
                order.append(remat.Call(len(planned) + len(fixed), stretch.gradients))
                fixed.append([remat.Option(stretch.held + stretch.scratch, stretch.held, 0.0)])
            if call:
                order.append(remat.Call(keys.index(call.key), call.gradients))

        def share(options: Sequence[Sequence[remat.Option]], budget: int = _UNLIMITED) -> Any:
            return remat.share([*options, *fixed], order, budget)

        peak = share([[_running(graph.plan)] for graph in planned]).peak
        totals = Totals(
            calls, self.bytes, self.overhead.gross(peak), sum(each.held for each in stretches)
        )
        if self._budget is None:
            return totals
        if self._budget.kind == "min":
            return replace(totals, budget=totals.peak)
        if self._awaits_another(_path(calls)) and totals.peak <= (self.bytes or 0):
            return totals
        budget = self.bytes
        if budget is None:
            unbudgeted = share([_calibrated(graph.plan)[:1] for graph in planned]).peak
            budget = int(self._budget.value * self.overhead.gross(unbudgeted))
        options = [self._options(graph) for graph in planned]
        try:
            shares = share(options, max(self.overhead.allowance(budget), min(peak, budget)))
        except remat.BudgetError as error:
            held = f"Code that Dynamo did not compile holds {totals.uncompiled} bytes of that."
            raise remat.BudgetError(f"{error}\n{held}", self.overhead.gross(error.floor)) from None
        for graph in calls:
            index = keys.index(graph.key)
            chosen, room = options[index][shares.chosen[index]], shares.room[index]
            self._aims[graph.key] = Aim(room, most_held=chosen.held)
            is_over = graph.plan.peak > room or graph.plan.held > chosen.held
            graph.is_stale = is_over or chosen.cost < graph.plan.cost * (1 - _WORTH_COMPILING)
        return replace(totals, budget=budget)

    def _awaits_another(self, path: Path) -> bool:
        """A path refused twice comes back, so sharing out without it would refuse it for ever."""
        for start in [start for start in self._refused if path[: len(start)] == start]:
            del self._refused[start]
        return any(times > 1 for times in self._refused.values())

    def _options(self, graph: PlannedGraph) -> list[remat.Option]:
        """A graph that has a share may only shrink, so that the steps seen before still fit."""
        running = _running(graph.plan)
        options = [running, *_calibrated(graph.plan)]
        if graph.key in self._aims:
            return [o for o in options if o.peak <= running.peak and o.held <= running.held]
        return options

    def _refuse(self, graph: PlannedGraph, budget: int) -> None:
        """Earlier graphs go back to their floors, on which the step may fit when it is repeated."""
        step, self._step = self._step, _Step()
        self._is_watching = True
        loose = [e for e in (*step.calls, graph) if e.plan.cost != e.plan.options[-1].cost]
        for each in loose:
            each.is_stale = True
            self._aims.pop(each.key, None)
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
        raise remat.BudgetError(
            f"Graph {len(step.calls) + 1} of this step needs {graph.plan.peak} bytes beside the "
            f"{step.held} that are already held, which is over the budget of {spell_size(budget)}. "
            f"Later graphs may need more.\n{remedy}",
            step.held + graph.plan.peak,
        )


def _path(calls: Sequence[PlannedGraph]) -> Path:
    return tuple(graph.key for graph in calls)


def _running(plan: remat.Plan) -> remat.Option:
    return remat.Option(plan.peak, plan.held, plan.cost)


def _calibrated(plan: remat.Plan) -> list[remat.Option]:
    """The simulated frontier, shifted by the error that the compiler found in the running plan."""
    simulated = min(plan.options, key=lambda o: (abs(o.cost - plan.cost), abs(o.held - plan.held)))
    return [
        replace(option, peak=option.peak + plan.peak - simulated.peak) for option in plan.options
    ]
