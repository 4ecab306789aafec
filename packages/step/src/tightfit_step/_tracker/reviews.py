"""Settles each step after its forward, and divides the room anew if the step has changed."""

import warnings
from collections.abc import Hashable
from functools import partial

from tightfit_remat import BudgetError
from tightfit_step._divide.division import Totals, uncompiled_cause
from tightfit_step._divide.graph import GraphCall
from tightfit_step._divide.room import Room
from tightfit_step._divide.trace import SeenStep, Stretch
from tightfit_step._tracker.accounts import Accounts
from tightfit_step._tracker.measurements import Measurements
from tightfit_step._tracker.recording import Recording

_WORTH_A_WARNING = 0.25
"""The share of the peak that uncompiled code may hold before the user is told."""


class Reviews:
    """What the earlier steps have shown of their calls and of their uncompiled code."""

    def __init__(self, accounts: Accounts) -> None:
        self._accounts, self.measurements = accounts, Measurements()
        self.must_walk = True
        """True if the next step's autograd graph must be read for uncompiled code."""
        self.tied: set[Hashable] = set()
        """The keys of the graphs whose calls all run one plan."""
        self._totals: dict[tuple[Room, tuple[GraphCall, ...]], Totals] = {}
        self._has_paths = False

    def forget(self) -> None:
        """Has the next step reviewed as a new one."""
        self._totals, self.must_walk = {}, True

    def end(self, step: Recording, results: object) -> None:
        """Settles a step after its last forward, and before any backward."""
        accounts = self._accounts
        calls = tuple(step.calls)
        if calls and calls[0].graph.is_whole:
            self.must_walk = False
            if calls[:1] != accounts.latest.calls:
                accounts.publish(accounts.division.alone(calls[0]))
        elif calls and not step.is_walked:
            # The last step had no uncompiled code. If this is another path, the next ones look.
            self._has_paths |= (
                accounts.division.shares.planned_for.room,
                calls,
            ) not in self._totals
            self.must_walk = self._has_paths
            self._review(SeenStep(calls, (Stretch(),) * (len(calls) + 1)))
        else:
            self._end_walked(step, step.seen(results, self.tied))

    def _end_walked(self, step: Recording, seen: SeenStep) -> None:
        if not seen.outside and not any(call.graph.needs_gradient for call in seen.calls):
            return
        # Uncompiled code may grow with no graph changing, so it is read again in every step.
        self.must_walk = seen.outside > 0 or self._has_paths
        self.measurements.note(step, seen, partial(self._review_after_backward, seen))
        self._review(seen)
        if step.meter and seen.stretches[-1].scratch:  # Its autograd nodes will close the gap.
            step.walker.gap = self.measurements.open_gap()

    def _review(self, seen: SeenStep) -> None:
        """Divides the room anew, if the step is new or its uncompiled code has grown."""
        accounts = self._accounts
        seen = self.measurements.applied(seen)
        known = self._totals.get((accounts.division.shares.planned_for.room, seen.calls))
        if known is not None and seen.outside <= known.outside:
            accounts.latest = known
            return
        if known is None:
            accounts.read_again()
        key = accounts.division.shares.planned_for.room, seen.calls
        try:
            accounts.division, totals = accounts.division.after(seen)
        except BudgetError as error:
            self._totals.pop(key, None)
            self.must_walk = True
            raise accounts.restated(error) from None
        self._totals[key] = totals
        self.must_walk |= not accounts.division.keeps(seen.calls)
        accounts.publish(totals)
        if accounts.limit.is_given and totals.uncompiled > _WORTH_A_WARNING * totals.peak:
            warnings.warn(uncompiled_cause(totals.uncompiled)[0], stacklevel=1)

    def _review_after_backward(self, seen: SeenStep) -> None:
        """Warns where it would refuse, since an error here would lose the gradients."""
        try:
            self._review(seen)
        except BudgetError as error:
            warnings.warn(f"The last step went over its budget. {error}", stacklevel=1)
