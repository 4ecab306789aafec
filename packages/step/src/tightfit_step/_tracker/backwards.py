"""Checks, as each backward starts, what the script has added to a step since its call returned."""

import weakref

import torch

from tightfit_remat import BudgetError
from tightfit_step import _torch
from tightfit_step._backward.backwards import Backward
from tightfit_step._observe.outside import Outside
from tightfit_step._tracker.accounts import Accounts
from tightfit_step._tracker.calls import Calls
from tightfit_step._tracker.forwards import Several
from tightfit_step._tracker.measurements import Measurements


class BackwardChecks:
    """The observer of every `backward()` in the process."""

    def __init__(self, accounts: Accounts, calls: Calls, measurements: Measurements) -> None:
        self._accounts, self._calls, self._measurements = accounts, calls, measurements
        self.is_in_place = False
        """True if a total covers any use of the model, also one that is not a compiled call."""
        self._reads_earlier = False
        """True if the latest step's arguments may have come from a forward that waits."""

    def note_returned(self, nodes: range, arguments: object, results: list[torch.Tensor]) -> None:
        """Readies the check of what follows a training step. The first step's is measured."""
        accounts = self._accounts
        around, memory = accounts.surroundings, accounts.memory
        step = around.note_returned(nodes, accounts.latest, memory.argument_bytes)
        given = _torch.plain_tensors(arguments) if accounts.reading.waiting else ()
        self._reads_earlier = any(each.grad_fn for each in given)
        wide = [x for x in results if x.dim() and x.requires_grad and x.device == memory.device]
        # Little follows a call that returns only a loss.
        if wide and accounts.limit.is_whole_device:
            step.results.add(None, wide)
            step.result_bytes = step.results.bytes().total()
            last = next(reversed(self._calls.waiting), None)
            if last and last() and not (around.has_measured or self._measurements.gap):
                step.gap = self._measurements.open_gap()
                weakref.finalize(last(), step.gap.close)  # The backward may never come.

    def before_backward(self, backward: Backward) -> None:
        """Checks what the script has added to the step, as it starts any backward."""
        accounts = self._accounts
        if self._calls.running:
            return
        if accounts.cap.card is not None:  # A backward that raises runs no autograd callback.
            backward.at_end.callback(accounts.cap.release, "backward")
        around, limit = accounts.surroundings, accounts.limit
        may_bypass = self.is_in_place and limit.is_whole_device
        if not (around.step.nodes or may_bypass):
            return
        outside = Outside(backward.roots, around.step.nodes)
        try:
            if accounts.reading.waiting and limit.is_strict:
                self._check_forwards(outside)
            if not (outside.reaches_step or (may_bypass and accounts.memory.owns(outside.leaves))):
                return
            if around.step.gap:
                around.step.gap.close()
            if (outside.nodes or around.step.gap) and limit.is_whole_device:
                self._check_outside(outside, backward)
            is_unplanned = backward.keeps_graph or backward.returned or around.step.backwards
            if outside.reaches_step and is_unplanned:
                accounts.forget_room()
                held = accounts.reading.footprint
                existing = held.accumulated - held.outside_budget(held.accumulated)
                around.check_retained(backward, existing, accounts.division.room)
        except BudgetError as error:
            raise accounts.restated(error) from None

    def _check_forwards(self, outside: Outside) -> None:
        """Checks the forwards before the latest one, if this backward may be theirs."""
        accounts, waiting = self._accounts, set(map(id, self._calls.still_waiting()))
        earlier = [call for call in accounts.reading.waiting if id(call) in waiting]
        is_theirs = outside.reaches_earlier or (outside.reaches_step and self._reads_earlier)
        if earlier and is_theirs and accounts.latest.calls:
            has_gradients = outside.reaches_step or len(waiting) == len(earlier)
            accounts.forget_room()
            several = Several(earlier, accounts.latest, has_gradients)
            accounts.forwards.check(several, accounts.reading, accounts.division.room)

    def _check_outside(self, outside: Outside, backward: Backward) -> None:
        """Raises if the code outside the step is known not to fit, and measures it if it is new."""
        accounts = self._accounts
        around, memory, reaches = accounts.surroundings, accounts.memory, outside.reaches_step
        saved = memory.note_outside(*outside.saved())
        if not reaches:
            memory.note_whole_model()
            accounts.read_again()
        if (most := accounts.division.room.most) is None:
            return
        if reaches:  # By now the script has mostly dropped the results of the step before.
            own = around.step.results.bytes().total()
            most += max(accounts.reading.footprint.batch + own - memory.batch_bytes(), 0)
        if meter := around.check_outside(outside, saved, most):
            accounts.forget_room()

            def note(error: object, *_: object) -> None:
                if error is None:
                    around.note_outside(reaches, meter, most)

            backward.at_end.push(note)
