"""Counts and checks the optimizers' updates, under a total."""

from collections.abc import Callable
from functools import partial

from torch.optim import Optimizer

from tightfit_step import _torch
from tightfit_step._offload.residence import Residence
from tightfit_step._tracker.accounts import Accounts


class UpdateChecks:
    """The watcher of every `optimizer.step()` in the process."""

    def __init__(self, accounts: Accounts) -> None:
        self._accounts, self._is_check_due = accounts, False
        self.residence: Residence | None = None

    def before_update(self, optimizer: Optimizer) -> None:
        """Counts and checks an optimizer. Under a total it is called before every `step()`."""
        memory = self._accounts.memory
        if self.residence:
            self.residence.before_update(optimizer)
        is_new = not memory.knows(optimizer)
        is_due = is_new or self._is_check_due or not optimizer.state
        if memory.note_optimizer(optimizer) and is_due and not _torch.in_backward():
            if memory.is_card:
                memory.read_card()
            memory.engines.read(memory.parameters)
            self._accounts.reading = memory.read()
            self._accounts.check_update()
            self._is_check_due = False

    def begin_update(self, optimizer: Optimizer, has_closure: bool) -> list[Callable[[], object]]:
        """Caps and measures an update of this job's. Returns what undoes that if it raises."""
        memory, cap = self._accounts.memory, self._accounts.cap
        if not memory.knows(optimizer) or _torch.in_backward():
            return []
        undo = [None if has_closure or memory.has_away else memory.measure_update(optimizer)]
        if cap.card is not None:
            cap.hold("update")
            undo.append(partial(cap.release, "update"))
        return list(filter(None, undo))

    def after_update(self, optimizer: Optimizer) -> None:
        self._accounts.cap.release("update")
        self._is_check_due |= self._accounts.memory.note_update(optimizer)
