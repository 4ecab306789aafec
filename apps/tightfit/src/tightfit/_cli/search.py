"""Finds the largest size that fits, in few tries, since each is a trace and a search for a plan.

A step's memory grows about linearly with its size, so each try is a secant step. The floor comes
from a heuristic and is not quite monotonic, so a still larger size that fits may be missed.
"""

import math
from collections.abc import Mapping

_CLOSE = 1.03
"""The search ends when nothing this many times as large as its answer is likely to fit."""
_AIM = 0.99
"""A try that aims just short of the limit is likely to be the last."""
_LEAP = 16
"""The largest factor between two tries. Extrapolating from a flat need would give no bound."""
_BITS = 7
"""A size has this many significant bits, so that large ones are round and divide into tiles."""


def next_size(shares: Mapping[int, float], least: int, most: int | None) -> int | None:
    """Returns the next size to try, or None. `shares` maps each size tried to need / room."""
    low = largest_fitting(shares) or 0
    high = min((size for size in shares if size > low), default=math.inf)
    if low == most or high <= max(least, _CLOSE * low) or math.inf in shares.values():
        return None
    below = max((size for size in shares if size < low and shares[size] <= 1), default=None)
    if below and _reaching(1, shares, below, low) <= _CLOSE * low < (most or math.inf):
        return None
    nearest, *others = sorted(shares, key=lambda size: abs(math.log(shares[size])))
    aim = max(_AIM, (1 + shares.get(low, 0)) / 2)
    guess = _reaching(aim, shares, others[0] if others else 0, nearest)
    if not low < guess < high:
        guess = math.sqrt(low * high) if low else high / _LEAP
    guess = min(guess, _LEAP * max(shares))
    if most is not None and guess >= most and most not in shares:
        return most
    size = max(rounded(guess), _above(low), least)
    return size if size < high and size <= (most or size) else None


def largest_fitting(shares: Mapping[int, float]) -> int | None:
    return max((size for size, share in shares.items() if share <= 1), default=None)


def rounded(size: float) -> int:
    return int(size) // _step(int(size)) * _step(int(size))


def _reaching(share: float, shares: Mapping[int, float], one: int, other: int) -> float:
    """Returns where the line through two tried sizes reaches `share`. Size 0 needs nothing."""
    slope = (shares[other] - shares.get(one, 0)) / (other - one)
    return other + (share - shares[other]) / slope if slope > 0 else math.inf


def _above(size: int) -> int:
    return rounded(size * math.sqrt(_CLOSE)) + _step(size)


def _step(size: int) -> int:
    return 1 << max(size.bit_length() - _BITS, 0)
