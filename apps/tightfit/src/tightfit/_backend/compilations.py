"""How often one backend may trace one function, and Dynamo's settings while it does."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType

from tightfit import _torch
from tightfit._backend.collector import no_full_collections
from tightfit._progress import TRACING, Progress
from tightfit._torch import frames

_MOST = 64
"""The most traces of one function under a budget. Calls that need another run uncompiled."""


class Compilations:
    def __init__(self, budgeted: bool, progress: Progress, most: int | None = None) -> None:
        self._budgeted, self._progress = budgeted, progress
        self._limit = max((most or _MOST) * budgeted, _torch.recompile_limit())
        self._counts, self._has_graph = Counter[CodeType](), False
        self._causes: dict[CodeType, str] = {}
        """Why each function was last traced."""
        self.strict: CodeType | None = None
        """The function that must be one graph. A break in it raises before any of it has run."""

    @contextmanager
    def compiling(self, code: CodeType, cause: Callable[[], str]) -> Iterator[bool]:
        """Applies tightfit's settings while Dynamo has a frame. Yields False to have it skipped."""
        is_spent = self._counts[code] >= self._limit
        if is_spent and self._budgeted:
            self._give_up(code, self._causes.get(code, ""))
            yield False
            return
        undo = _torch.like_eager_in_dynamo(self._budgeted, lifted=not is_spent)
        self._has_graph = False
        try:
            with (
                self._progress.waiting(TRACING, cause),
                no_full_collections(),
                frames.without_graph_breaks(code is self.strict),
            ):
                yield True
        finally:
            self._counts[code] += self._has_graph
            self._causes[code] = cause()
            undo()

    def count(self) -> None:
        """Notes that the frame has given a graph. Under DDP it gives several."""
        self._has_graph = True

    def _give_up(self, code: CodeType, cause: str) -> None:
        why = f"it has been traced {self._limit} times{cause and f', last for `{cause}`'}"
        if code is self.strict:
            raise frames.GraphBreakError(why, is_limit=True)
        if self._counts[code] == self._limit:
            self._counts[code] += 1
            warnings.warn(
                f"{code.co_name} now runs uncompiled whenever no trace of it serves, since {why}. "
                "Its memory is measured, and no plan can lower it. If a Python number keeps "
                "changing, pass it as a tensor. TORCH_LOGS=recompiles shows every cause.",
                stacklevel=1,
            )


def warn_at_the_last_compilation() -> None:
    """Warns a bare backend's user, whose functions have Dynamo's own limit."""
    if _torch.is_last_compilation():
        warnings.warn(
            "This function has reached Dynamo's recompile limit. The next new shape or "
            "plan will run uncompiled, outside the budget. Raise "
            "torch._dynamo.config.recompile_limit, or use tightfit.compile.",
            stacklevel=1,
        )
