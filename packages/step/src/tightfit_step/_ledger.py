"""Counts each step's graphs against one budget, with the uncompiled code between them.

That code is measured from the first step, and the budget is shared out anew if it takes more than
was estimated.
"""

import math
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import tightfit_remat as remat
from tightfit_step import _torch
from tightfit_step._budget import Budget, spell_size
from tightfit_step._gap import Gap
from tightfit_step._graph import PlannedGraph
from tightfit_step._job import Job
from tightfit_step._meter import Meter
from tightfit_step._parameters import is_dropped
from tightfit_step._shares import Path, Shares, Totals, path_of
from tightfit_step._uncompiled import Stretch, Walker

_WORTH_A_WARNING = 0.25
"""The share of the peak that uncompiled code may hold before the user is told."""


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


class Ledger(Shares):
    """The arguments are those of its `Job`."""

    def __init__(
        self, budget: Budget | None, reserve: int = 0, arena: Callable[[], int] | None = None
    ) -> None:
        super().__init__(budget, Job(budget, reserve, arena))
        self.latest = Totals(budget=self.bytes)
        self._known: dict[tuple[PlannedGraph, ...], Totals] = {}
        self._measured: dict[Path, tuple[int, Walker]] = {}
        """For each path: the estimate of its uncompiled code then, and what has measured it."""
        self.wants_measuring = False
        """Whether the next step should be given a meter."""
        self.gap = Gap()
        """It is open from the end of a step that was measured until its backward."""
        self._is_watching = True
        self._step = _Step()

    @property
    def budget(self) -> int | None:
        """That of the latest step."""
        if self.job.is_whole_device and self.room.most is not None:
            return max(self.room.aim, min(self.latest.peak, self.room.most))
        return self.latest.budget

    @property
    def has_calls(self) -> bool:
        return bool(self._step.calls)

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
            self.latest = self._known[calls] = self._known.get(calls) or self._alone(calls[0])
        elif calls and not step.walker:
            known = self._known.get(calls)
            self.latest, self._is_watching = known or self.latest, known is None
        else:
            stretches, path = [*step.stretches, step.watch().reach(results)], path_of(calls)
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

    def _review(self, calls: tuple[PlannedGraph, ...], stretches: list[Stretch]) -> None:
        if measured := self._measured.get(path_of(calls)):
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

    def _refuse(self, graph: PlannedGraph, budget: int) -> None:
        step, self._step = self._step, _Step()
        self._is_watching = True
        remedy = 'Raise the budget, use budget="min", or lower the batch size.'
        if self._back_to_floors([*step.calls, graph]):
            remedy = "The step took a new path. Repeat it: it will start from its lowest plans."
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


def _outside(stretches: Iterable[Stretch]) -> int:
    return sum(stretch.held + stretch.scratch + stretch.gap for stretch in stretches)
