"""What has been learnt about each shape that one callable was called with."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from tightfit_graphtree._record.recording import Recording
from tightfit_graphtree._trace import Trace

_REMEMBERED = 256
"""How many unrecorded shapes are remembered: enough to see a padded length recur."""


@dataclass(eq=False)
class ShapeState:
    """The state of one callable at one shape key."""

    owner: Hashable = field(default_factory=object)
    calls: int = 0
    objection: str | None = None
    recordings: list[Recording] = field(default_factory=list)
    recorded: int = 0  # with those that were dropped since
    moves: int = 0  # how often a recording was dropped because a fixed input was gone
    cramped: int = 0  # how often there was no room to record
    copied_out: frozenset[int] = frozenset()  # buffers that callers keep, and so get copies of
    _step_traces: Sequence[Trace] = ()
    _index: int = 0

    @property
    def is_warm(self) -> bool:
        return bool(self._step_traces)

    def forecast(self) -> Sequence[Trace]:
        """Returns the trace of the latest warm-up, and the traces after it in the same step."""
        return self._step_traces[self._index :]

    def warmed(self, step_traces: list[Trace]) -> None:
        """Records a warm-up: the last item of `step_traces`, which grows until the step ends."""
        if self._step_traces is not step_traces:
            self._step_traces, self._index = step_traces, len(step_traces) - 1


class Shapes:
    def __init__(self) -> None:
        self.states: dict[Hashable, ShapeState] = {}

    def called_with(self, key: Hashable) -> ShapeState:
        shape = self.states.get(key)
        if shape is None:
            unrecorded = [key for key, each in self.states.items() if not each.recorded]
            if len(unrecorded) >= _REMEMBERED:
                del self.states[unrecorded[0]]
            shape = self.states[key] = ShapeState()
        shape.calls += 1
        return shape

    @property
    def recorded(self) -> int:
        return sum(bool(shape.recorded) for shape in self.states.values())
