"""Lets the ranks that run one model agree, through the process group's store.

That takes no collective, so a rank can say that it refuses a step wherever it has got to. The
others hear of it in their next round, before they enter a collective that it would never join.
"""

import hashlib
import json
from collections.abc import Collection
from dataclasses import astuple, replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch.distributed as dist

from tightfit_remat import BudgetError
from tightfit_step._torch.ddp import default_store

_KNOWN = WeakKeyDictionary[Any, dict[tuple[int, ...], "Ranks"]]()
"""By the default process group, which a script may destroy and start again."""


class Stopped(NamedTuple):
    """What another rank has raised."""

    rank: int
    refusal: list[Any] | None
    text: str

    def error(self) -> RuntimeError:
        if self.refusal is None:
            return RuntimeError(f"Rank {self.rank} has failed in this step: {self.text}")
        error = BudgetError(*map(_as_tuples, self.refusal))
        return replace(error, subject=f"On rank {self.rank}, {_in_a_sentence(error.subject)}")


class Ranks:
    """Some ranks that take part in the same rounds, in the same order."""

    def __init__(self, members: tuple[int, ...]) -> None:
        self._count, self._round = len(members), 0
        self._store: Any = None
        self._heard: BaseException | None = None
        if len(members) > 1 and (store := default_store()) is not None:
            name = f"tightfit/{hashlib.sha256(repr(members).encode()).hexdigest()[:16]}"
            start = store.add(f"{name}/starts/{dist.get_rank()}", 1)  # The store may be older.
            self._store = dist.PrefixStore(f"{name}/{start}", store)  # type: ignore[attr-defined]

    @staticmethod
    def of(members: Collection[int]) -> "Ranks":
        known, key = _KNOWN.setdefault(dist.group.WORLD, {}), tuple(sorted(set(members)))
        if key not in known:
            known[key] = Ranks(key)
        return known[key]

    def start_anew(self) -> None:
        """Forgets what has been told since the last round. Every rank must call this."""
        self._round += 1

    def least(self, *values: int) -> list[int]:
        """Waits for all ranks, and returns the least of each value. Raises if one has failed."""
        if (store := self._store) is None:
            return list(values)
        now, self._round = self._round, self._round + 1
        store.append(f"{now}/values", f"{json.dumps(values)}\n")
        if store.add(f"{now}/count", 1) == self._count:
            given = map(json.loads, store.get(f"{now}/values").splitlines())
            least = list(map(min, zip(*given, strict=True)))
            store.compare_set(f"{now}/verdict", "", json.dumps({"least": least}))
            for key in ("values", "count", "verdict"):  # All have come, and so have read those.
                store.delete_key(f"{now - 1}/{key}")
        verdict = json.loads(store.get(f"{now}/verdict"))
        if "least" not in verdict:
            self._heard = Stopped(**verdict).error()
            raise self._heard
        return list(verdict["least"])

    def tell(self, error: Exception, *, skips_round: bool) -> None:
        """Has the next round raise this error. That holds here too, unless it `skips_round`."""
        heard, self._heard = self._heard, None
        if self._store is None or error is heard:
            return
        refusal = list(astuple(error)) if isinstance(error, BudgetError) else None
        said = Stopped(dist.get_rank(), refusal, f"{type(error).__name__}: {error}")
        self._store.compare_set(f"{self._round}/verdict", "", json.dumps(said._asdict()))
        self._round += skips_round


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def _in_a_sentence(subject: str) -> str:
    return subject.replace("This ", "this ", 1)
