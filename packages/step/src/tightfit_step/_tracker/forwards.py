"""Makes room for a script that runs several forwards before their backward, or refuses it.

While the second forward runs, the script may be about to drop the first. That it has not is known
once a backward starts which reaches the first.
"""

import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

from tightfit_remat import BudgetError, Option, format_size
from tightfit_step._divide.division import Totals
from tightfit_step._divide.graph import GraphCall
from tightfit_step._divide.limit import Reading
from tightfit_step._divide.room import Room

_CAUSE = (
    "Several forwards come before one backward. Each holds its saved activations while the next "
    "runs, and the gradients of the last wait for those of the first."
)
_PLANNED_AGAIN = "Later steps are planned to leave room for that."
_REMEDIES = (
    "call backward() after each forward, and let the gradients accumulate",
    "compile one function that does all the forwards",
)


class Several(NamedTuple):
    """The forwards that a backward finds."""

    earlier: Sequence[GraphCall]
    """The calls that waited as the latest step began, and still do."""
    latest: Totals
    has_gradients: bool
    """True if the latest step's backward runs before theirs. If not, it still holds its tensors."""


class Forwards:
    """Learns how much each of a script's forwards may take."""

    def __init__(self) -> None:
        self._most_each: int | None = None

    def reserved(self, room: Room) -> int:
        """Returns what the plans of a forward should leave free for the others."""
        return 0 if self._most_each is None else max(room.aim - self._most_each, 0)

    def limit(self, most: int) -> None:
        self._most_each = max(min(most, self._most_each or most), 1)

    def check_evaluation(self, peak: int, waiting: int, most: int) -> None:
        """Takes in a call without gradients that does not fit beside what a forward holds."""
        cause = "A call without gradients comes between a forward and its backward."
        if self._most_each is not None and self._most_each <= max(most - peak, 1):
            remedies = "make that call before the forward", *BudgetError.remedies
            raise BudgetError(peak + waiting, most, causes=(cause,), remedies=remedies)
        self.limit(most - peak)
        warnings.warn(
            f"This step may hold {format_size(peak + waiting, round_up=True)}, which is over the "
            f"budget of {format_size(most)}. {cause} {_PLANNED_AGAIN}",
            stacklevel=1,
        )

    def check(self, several: Several, reading: Reading, room: Room) -> None:
        """Raises if the forwards cannot fit, and warns if they will only on other plans.

        `reading` and `room` are those with which the latest step began.
        """
        earlier, latest, has_gradients = several
        # The room is already less what all but the last of the waiting forwards hold.
        counted = sum(call.graph.plan.held for call in reading.waiting) - reading.doubtful
        most, held = (room.most or 0) + counted, sum(call.graph.plan.held for call in earlier)
        gradients = reading.footprint.gradients
        beside = gradients if has_gradients else sum(x.graph.plan.held for x in latest.calls)
        working = [call.graph.working or call.peak - call.graph.plan.held for call in earlier]
        peak = held + max(latest.peak + gradients * reading.use.adds, beside + max(working))
        if peak <= most:
            return
        count = 1 + math.ceil(len(earlier) / len(latest.calls))
        own = latest.calls[0].frontier() if len(latest.calls) == 1 else []
        is_on_floor = self._most_each is not None and latest.peak > self._most_each
        if is_on_floor or all(map(_is_lowest, (*earlier, *latest.calls))):
            # A backward that hands gradients over as it goes adds them to those that wait.
            pairs = zip(working, earlier, strict=True)
            sure = (n for n, x in pairs if x.graph.working or x.graph.hook_room is None)
            if held + max(latest.peak, beside + max(sure, default=0)) > most:
                remedies = *_REMEDIES, *BudgetError.remedies
                raise BudgetError(peak - counted, room.most, causes=(_CAUSE,), remedies=remedies)
            return
        self._most_each = _most_each(own, count, most - room.slack - gradients, latest.peak)
        warnings.warn(
            f"This step may hold {format_size(peak, round_up=True)}, which is over the budget of "
            f"{format_size(most)}. {_CAUSE} {_PLANNED_AGAIN}",
            stacklevel=1,
        )


def _is_lowest(call: GraphCall) -> bool:
    """True if the call is known to have no lower plan. A chain's frontier is only a sketch."""
    return call.graph.planned_for is not None and call.graph.is_at_floor


def _most_each(frontier: Sequence[Option], count: int, room: int, now: int) -> int:
    """Returns a peak, below the one they have `now`, at which this many forwards fit the room."""
    fitting = (each.peak for each in frontier if (count - 1) * each.held + each.peak <= room)
    most = max([room // count, *fitting])
    return max(most if most < now else now // 2, 1)
