"""Decides when the uncompiled code in a step is measured, and keeps what was found."""

from collections.abc import Callable
from dataclasses import replace

from tightfit_step._divide.graph import Slot
from tightfit_step._divide.trace import SeenStep
from tightfit_step._observe.gap import Gap
from tightfit_step._observe.uncompiled import Walker
from tightfit_step._tracker.recording import Recording


class Measurements:
    """What the uncompiled code took on each path through the model."""

    def __init__(self) -> None:
        self.is_due = False
        """True if the next training step is to be measured."""
        self.gap: Gap | None = None
        """Measures what runs between a measured step's forward and its backward."""
        self._paths: dict[tuple[Slot, ...], tuple[int, Walker]] = {}
        """For each path: the estimate of its uncompiled code when it was measured, and by what."""

    def note(self, step: Recording, seen: SeenStep, on_backward: Callable[[], None]) -> None:
        """Takes in a step whose forward has ended. `on_backward` follows a measured backward."""
        path, estimate = _path(seen), seen.outside
        if step.meter:
            if path in self._paths:
                step.walker.earlier = self._paths[path][1].measured(seen.stretches)
            # A meter that started in the middle of the step missed some, so the next reads all.
            self._paths[path] = estimate if self.is_due else -1, step.walker
            step.walker.on_backward = on_backward
        self.is_due = path not in self._paths or estimate > self._paths[path][0]

    def applied(self, seen: SeenStep) -> SeenStep:
        """Returns the step with the measured temporaries, where those are above the estimate."""
        if measured := self._paths.get(_path(seen)):
            return replace(seen, stretches=measured[1].measured(seen.stretches))
        return seen

    def open_gap(self) -> Gap:
        self.gap = Gap()
        self.gap.open()
        return self.gap

    def close_gap(self) -> None:
        if self.gap:
            self.gap.close()
        self.gap = None


def _path(seen: SeenStep) -> tuple[Slot, ...]:
    return tuple(call.slot for call in seen.calls)
