"""The plans of one traced graph, of which each call runs the one that suits its sizes and share.

If none does, the graph is planned again, and not traced again.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tightfit._torch.trace import Trace
from tightfit_remat import BudgetError
from tightfit_step import PlannedGraph, Tracker

_Call = Callable[..., Any]


@dataclass(frozen=True)
class Compiled:
    """One plan of a graph, compiled."""

    run: _Call
    graph: PlannedGraph
    ranges: Mapping[int, range]
    """For the position of each input that is a size, the values that the plan is for."""

    def covers(self, inputs: Sequence[Any]) -> bool:
        return all(inputs[position] in each for position, each in self.ranges.items())


class Plans:
    """What Dynamo calls in place of one graph.

    `plan_again` is given the inputs and the cause. `trace_again` runs the graph traced anew.
    """

    def __init__(
        self,
        first: Compiled,
        tracker: Tracker,
        trace: Trace,
        plan_again: Callable[[Sequence[Any], str], Compiled],
        trace_again: _Call,
    ) -> None:
        self._first, self._newest_first, self._tracker, self._trace = first, [first], tracker, trace
        self._plan_again, self._trace_again = plan_again, trace_again
        self.is_spent = False
        """True once Dynamo must trace again: replanning was interrupted, or a call's sizes have
        broken a guard that replanning added."""

    def __call__(self, *inputs: Any) -> Any:
        for each in self._newest_first:
            if each.covers(inputs) and self._tracker.is_current(each.graph):
                break
        else:
            if self._trace.allows(inputs):
                self._newest_first.insert(0, each := self._new_plan(inputs))
        if self._trace.allows(inputs):
            return each.run(*inputs)
        self.is_spent = True
        return self._trace_again(*inputs)

    def _new_plan(self, inputs: Sequence[Any]) -> Compiled:
        try:
            return self._plan_again(inputs, self._cause(inputs))
        except BudgetError:
            raise
        except BaseException:  # The trace and its planners may be half changed.
            self.is_spent = True
            raise

    def _cause(self, inputs: Sequence[Any]) -> str:
        covering = [each.graph for each in self._newest_first if each.covers(inputs)]
        if covering:
            return self._tracker.why_not(covering[0])
        sizes = ", ".join(dict.fromkeys(str(inputs[i]) for i in self._first.ranges))
        return f"no plan covers the size {sizes}"
