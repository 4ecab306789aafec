"""The 0/1 entry point: check the input, find the solver, and check what it returns."""

import numbers
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points

from ._numbers import number, paired, total, whole

Solver = Callable[..., Iterable[int]]

_GROUP = "tightfit.solvers"


@dataclass(frozen=True)
class Solution:
    """A packing that fits. The totals are ints when their terms are."""

    chosen: tuple[int, ...]
    """From `solve`, the items taken, ascending. From `solve_groups`, each group's option."""
    value: float
    weight: float


def solve(
    weights: Iterable[float],
    values: Iterable[float],
    capacity: float,
    solver: str | Solver = "dp",
    **options: object,
) -> Solution:
    """Choose the items of greatest total value whose total weight is at most `capacity`.

    Args:
        weights: One finite, non-negative int or float per item.
        values: Likewise.
        capacity: Never exceeded, in exact arithmetic, whichever solver runs.
        solver: `dp`, `greedy`, `hirschberg`, `ilp`, another name in the `tightfit.solvers`
            entry-point group, or a function from `(weights, values, capacity)` to indices.
        **options: Passed to the solver: `resolution` for `dp` and `hirschberg`, `time_limit`
            for `ilp`.
    """
    run = solver if callable(solver) else _named(solver)
    sizes, gains = paired(weights, values)
    capacity = number(capacity, "capacity")
    answer = run(tuple(sizes), tuple(gains), capacity, **options)
    chosen = _verified(answer, sizes, capacity, solver)
    return Solution(chosen, total([gains[i] for i in chosen]), total([sizes[i] for i in chosen]))


@cache  # Listing entry points scans the disk, which takes longer than most solves.
def _named(name: str) -> Solver:
    installed = entry_points(group=_GROUP)
    if name not in installed.names:
        known = ", ".join(sorted(installed.names))
        raise ValueError(
            f"There is no solver named {name!r}. Choose one of {known}, pass a function, "
            f"or install a package that registers it under {_GROUP!r}."
        )
    solver: Solver = installed[name].load()
    return solver


def _verified(
    answer: Iterable[object], weights: Sequence[float], capacity: float, solver: str | Solver
) -> tuple[int, ...]:
    chosen: set[int] = set()
    for index in answer:
        position = int(index) if isinstance(index, numbers.Integral) else -1
        if not 0 <= position < len(weights) or position in chosen:
            raise ValueError(
                f"Solver {solver!r} returned {index!r}, but must return distinct indices of the "
                f"{len(weights)} items. Fix it, or use a built-in solver."
            )
        chosen.add(position)
    taken = [weights[i] for i in chosen]
    sizes, room = whole(taken, capacity)
    if sum(sizes) > room:
        raise ValueError(
            f"Solver {solver!r} chose a weight of {total(taken)}, which is over the capacity of "
            f"{capacity}. Fix it, or use a built-in solver."
        )
    return tuple(sorted(chosen))
