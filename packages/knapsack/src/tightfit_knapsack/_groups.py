"""The multiple-choice knapsack, by dynamic programming over capacity.

Each group's lightest option is paid for first, so a feasible instance stays feasible however
coarse the table. The answer is exact when the spare capacity is at most `resolution` times the
common divisor of the options' extra weights. Beyond that it is worth at least any choice that
leaves `groups / resolution` of the spare capacity unused.
"""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from ._numbers import check_resolution, columns, number, paired, total, whole
from ._solve import Solution
from ._tables import RESOLUTION


def solve_groups(
    weights: Iterable[Iterable[float]],
    values: Iterable[Iterable[float]],
    capacity: float,
    *,
    resolution: int = RESOLUTION,
) -> Solution:
    """Choose exactly one option from each group, for the greatest value within `capacity`.

    Args:
        weights: For each group, one finite, non-negative number per option.
        values: The same shape. They may be negative: negate costs to minimise them.
        capacity: Never exceeded. It is a `ValueError` if even the lightest options do not fit.
        resolution: The most columns that the table may have.

    Returns:
        A solution whose `chosen[g]` is the index of the option taken from group `g`.
    """
    check_resolution(resolution)
    sizes, gains = _checked(list(weights), list(values))
    capacity = number(capacity, "capacity")

    flat, room = whole(list(itertools.chain(*sizes)), capacity)
    exact = _regrouped(flat, sizes)
    spare = room - sum(map(min, exact))
    if spare < 0:
        lightest = total([min(group) for group in sizes])
        raise ValueError(
            f"capacity is {capacity}, but the lightest option of every group adds up to "
            f"{lightest}. Raise the capacity, or add lighter options."
        )

    menus = [_worthwhile(w, v, spare) for w, v in zip(exact, gains, strict=True)]
    picks = _best_picks(
        [[w[i] - w[menu[0]] for i in menu] for w, menu in zip(exact, menus, strict=True)],
        [[v[i] for i in menu] for v, menu in zip(gains, menus, strict=True)],
        spare,
        resolution,
    )
    chosen = tuple(menu[pick] for menu, pick in zip(menus, picks, strict=True))
    return Solution(
        chosen,
        total([group[i] for group, i in zip(gains, chosen, strict=True)]),
        total([group[i] for group, i in zip(sizes, chosen, strict=True)]),
    )


def _checked(
    weights: list[Iterable[float]], values: list[Iterable[float]]
) -> tuple[list[list[float]], list[list[float]]]:
    if len(weights) != len(values):
        raise ValueError(
            f"weights has {len(weights)} groups and values has {len(values)}, "
            "but the lengths must match. Give every group one list of each."
        )
    groups = [paired(w, values[g], f"[{g}]", signed=True) for g, w in enumerate(weights)]
    for g, (options, _) in enumerate(groups):
        if not options:
            raise ValueError(f"Group {g} is empty, but needs an option. Add one, or drop it.")
    return [w for w, _ in groups], [v for _, v in groups]


def _regrouped(flat: Iterable[int], like: Sequence[Sequence[float]]) -> list[list[int]]:
    stream = iter(flat)
    return [list(itertools.islice(stream, len(group))) for group in like]


def _worthwhile(weights: Sequence[int], values: Sequence[float], spare: int) -> list[int]:
    """Returns the options that can fit and that beat every lighter one, lightest first."""
    lightest, *heavier = sorted(range(len(weights)), key=lambda i: (weights[i], -values[i]))
    menu = [lightest]
    for i in heavier:
        if values[i] > values[menu[-1]] and weights[i] - weights[lightest] <= spare:
            menu.append(i)
    return menu


def _best_picks(
    extras: list[list[int]], values: list[list[float]], spare: int, resolution: int
) -> list[int]:
    """Returns the best option of each group. Options must rise in value, and in weight from 0."""
    if sum(group[-1] for group in extras) <= spare:
        return [len(group) - 1 for group in extras]
    flat, width = columns(list(itertools.chain(*extras)), spare, resolution)
    picks = _trace(_regrouped(flat, extras), values, width)

    # Weights were rounded up, so there may be room left for a better option in some groups.
    spare -= sum(group[pick] for group, pick in zip(extras, picks, strict=True))
    for g, group in enumerate(extras):
        allowance = spare + group[picks[g]]
        picks[g] = max(i for i, extra in enumerate(group) if extra <= allowance)
        spare = allowance - group[picks[g]]
    return picks


def _trace(sizes: list[list[int]], values: list[list[float]], width: int) -> list[int]:
    best = np.zeros(width + 1)
    winners = []
    for group, gains in zip(sizes, values, strict=True):
        before, best = best, best + float(gains[0])
        winner = np.zeros(width + 1, dtype=np.min_scalar_type(len(group)))
        for i, size in enumerate(group[1:], start=1):
            offer = before[: max(width + 1 - size, 0)] + float(gains[i])
            winner[size:][offer > best[size:]] = i
            np.maximum(best[size:], offer, out=best[size:])
        winners.append(winner)

    picks = [0] * len(sizes)
    for g in reversed(range(len(sizes))):
        picks[g] = int(winners[g][width])
        width -= sizes[g][picks[g]]
    return picks
