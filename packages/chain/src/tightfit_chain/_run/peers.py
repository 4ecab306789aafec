"""Keeps the ranks of a sharded model in step, so that they gather alike and stop together.

Each step begins with a round. If any rank has not yet fitted a batch as large as its own, a round
also comes before each gather and at the end, and there a refusal reaches all the others.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tightfit_step import Ranks

_REMEMBERED = 64


class Fitted(NamedTuple):
    """A call that has run."""

    mode: Hashable
    sides: tuple[int, ...]
    peak: int
    """With no block left gathered."""
    has_recomputed: bool

    def covers(self, mode: Hashable, sides: tuple[int, ...]) -> bool:
        is_as_large = len(sides) == len(self.sides) and all(map(int.__ge__, self.sides, sides))
        return mode == self.mode and is_as_large

    def fits(self, most: int | None) -> bool:
        return most is None or self.peak <= most


class Peers:
    """The calls of one job that have fitted, and the rounds of the running one."""

    def __init__(self) -> None:
        self._fitted = list[Fitted]()
        self._ranks: Ranks | None = None
        self._is_sure = False

    def has_fitted(self, mode: Hashable, sides: tuple[int, ...], most: int | None) -> bool:
        """True if a call of these very sizes has run in this many bytes."""
        return any(x[:2] == (mode, sides) and x.fits(most) for x in self._fitted)

    def spare(
        self, mode: Hashable, sides: tuple[int, ...], aim: int, most: int | None
    ) -> int | None:
        """Returns what a call leaves of its aim with nothing recomputed. None: it may not fit."""
        known = (x for x in self._fitted if x.covers(mode, sides) and x.fits(most))
        return max((max(aim - x.peak, 0) * (not x.has_recomputed) for x in known), default=None)

    def note(self, call: Fitted) -> None:
        others = (x for x in self._fitted if x[:2] != call[:2])
        self._fitted = [call, *others][:_REMEMBERED]

    @contextmanager
    def step(self, ranks: Ranks | None) -> Iterator[None]:
        """Tells the others if the step fails before its last round."""
        self._ranks, self._is_sure = ranks, False
        try:
            yield
        except Exception as error:
            if ranks is not None and not self._is_sure:
                ranks.tell(error, skips_round=True)
            raise
        finally:
            self._ranks = None

    def begin(self, is_sure: bool, wanted: int) -> int:
        """Holds the first round. Returns the least of what the ranks have `wanted`."""
        if self._ranks is None:
            return 0
        are_sure, least = self._ranks.least(is_sure, wanted)
        self._is_sure = bool(are_sure)
        return least

    def meet(self, is_last: bool = False) -> None:
        """Holds a later round, if the step has those. Raises what another rank has raised."""
        if self._ranks is not None and not self._is_sure:
            self._ranks.least()
            self._is_sure = is_last
