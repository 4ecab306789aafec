"""How often one backend may compile one function, and Dynamo's settings while it does."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tightfit import _torch
from tightfit._backend.collector import no_full_collections
from tightfit._progress import TRACING, Progress
from tightfit_step import Tracker

_MOST = 64
"""The most compilations of one function under a budget, where running uncompiled is an error."""


class LimitError(RuntimeError):
    def __init__(self, cause: str = "") -> None:
        super().__init__(
            "A function has reached its recompile limit, and running uncompiled would ignore the "
            f"budget. {cause and f'The last check to fail was `{cause}`. '}"
            "If a Python number keeps changing, pass it as a tensor, or change it less often. "
            "Run with TORCH_LOGS=recompiles to see every cause, or raise "
            f"torch._dynamo.config.recompile_limit above {_MOST}."
        )


class Compilations:
    def __init__(self, budgeted: bool, tracker: Tracker, progress: Progress) -> None:
        self._budgeted, self._tracker, self._progress = budgeted, tracker, progress
        self._limit = max(_MOST * budgeted, _torch.recompile_limit())
        self._seen: set[tuple[object, object] | None] = set()
        self._is_lifted = True
        self._cause: Callable[[], str] = str

    @contextmanager
    def compiling(self, cause: Callable[[], str]) -> Iterator[None]:
        """Applies tightfit's settings, and shows progress, while Dynamo works on one frame."""
        self._cause = cause
        undo = _torch.like_eager_in_dynamo(self._budgeted, self._is_lifted)
        try:
            with self._progress.waiting(TRACING, cause), no_full_collections():
                yield
        finally:
            undo()

    def count(self) -> None:
        """Counts a graph's compilation, and raises over the limit. Under DDP several share one."""
        if not self._tracker.running:
            if self._budgeted and _torch.is_last_compilation():
                warnings.warn(
                    "This function has reached Dynamo's recompile limit. The next new shape or "
                    "plan will run uncompiled, outside the budget. Raise "
                    "torch._dynamo.config.recompile_limit, or use tightfit.compile.",
                    stacklevel=1,
                )
            return
        self._seen.add(_torch.compiling_frame())
        most = max(Counter(each[0] for each in self._seen if each).values(), default=0)
        if self._budgeted and most > self._limit:
            raise LimitError(self._cause())
        if not self._budgeted and most >= self._limit:  # From now on Dynamo's own limit holds.
            self._is_lifted = False
