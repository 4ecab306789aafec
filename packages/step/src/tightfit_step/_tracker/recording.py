"""Records the calls of the step that is running, and the uncompiled code between them."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

from tightfit_remat import BudgetError
from tightfit_step import _torch
from tightfit_step._divide.division import uncompiled_cause
from tightfit_step._divide.graph import GraphCall, PlannedGraph
from tightfit_step._divide.trace import SeenStep, Stretch
from tightfit_step._observe.meter import Meter
from tightfit_step._observe.uncompiled import Walker


class Recording:
    """One step, from its first forward to its last. Nothing in it outlasts the step."""

    def __init__(self, arguments: object = ()) -> None:
        self.calls: list[GraphCall] = []
        self.counts: dict[object, int] = {}
        """How often the graph of each key has been called, apart from its tied calls."""
        self.held = 0
        """What the calls so far, and the code between them, keep for backward."""
        self.is_walked = False
        """True once its autograd graph is being read."""
        self.meter: Meter | None = None
        """The meter that reads the code between the graphs, if this step is measured."""
        self._arguments = arguments
        self._stretches: list[Stretch] = []
        self._weights: set[tuple[object, ...]] = set()

    @cached_property
    def walker(self) -> Walker:
        self.is_walked = True
        return Walker(self._arguments)

    def measure(self) -> None:
        """Measures the uncompiled code from here on."""
        self.meter = Meter()
        self.walker.measure(self.meter, len(self.calls))
        self.meter.start()

    def repeats_weights(self, graph: PlannedGraph, inputs: Sequence[Any]) -> bool:
        """True if the graph has run on these weights before in this step, as a recurrent cell does.

        The data then decides the number of calls. Were they to use up the room between them, the
        next longer sequence would be refused.
        """
        weights = graph.key, *(id(x) for x in inputs if _torch.is_static(x))
        is_repeat = weights in self._weights
        self._weights.add(weights)
        return is_repeat

    def walk_to(self, graph: PlannedGraph, inputs: Sequence[Any], static: Collection[int]) -> None:
        """Counts the uncompiled code that made a graph's inputs. The `static` ones outlast it."""
        self.walker.growth = max(self.walker.growth, graph.growth(inputs))
        stretch = self.walker.reach([x for i, x in enumerate(inputs) if i not in static])
        self._stretches += [*[Stretch()] * (len(self.calls) - len(self._stretches)), stretch]
        self.held += stretch.held

    def add(self, call: GraphCall) -> None:
        self.calls.append(call)
        self.held += call.graph.plan.held
        if call.slot[1]:
            self.counts[call.slot[0]] = call.slot[1]

    def seen(self, results: object, tied: Collection[object]) -> SeenStep:
        """Returns the whole step, which has ended with these results. `tied` are graphs' keys."""
        calls = (c._replace(slot=(c.slot[0], 0)) if c.slot[0] in tied else c for c in self.calls)
        unread = [Stretch()] * (len(self.calls) - len(self._stretches))
        return SeenStep(tuple(calls), (*self._stretches, *unread, self.walker.reach(results)))

    def refusal(self, call: GraphCall, budget: int) -> BudgetError:
        """Returns the error for a call that does not fit beside what is already held."""
        causes = [
            f"That is what graph {len(self.calls) + 1} of this step needs, with what is already "
            "held for backward. Later graphs may need more.",
            *uncompiled_cause(sum(stretch.held for stretch in self._stretches)),
        ]
        if not all(each.graph.is_at_floor for each in [*self.calls, call]):
            causes.append("The step took a new path. Repeat it: it will start on its lowest plans.")
        return BudgetError(self.held + call.peak, budget, causes=tuple(causes))
