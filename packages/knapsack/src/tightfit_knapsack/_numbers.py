"""Checks the caller's numbers, sums them exactly, and scales them to integers."""

import math
import numbers
from collections.abc import Iterable, Sequence


def number(value: object, name: str, *, signed: bool = False) -> float:
    """Return `value` as a plain int or float, or raise if it is not a valid number."""
    if isinstance(value, int | numbers.Integral):
        plain: float = int(value)
    elif isinstance(value, float | numbers.Real):
        plain = float(value)
        if not math.isfinite(plain):
            raise ValueError(f"{name} is {plain}, but must be finite. Pass an ordinary number.")
    else:
        raise TypeError(f"{name} is {value!r}, but must be a number. Pass an int or a float.")
    if plain < 0 and not signed:
        raise ValueError(f"{name} is {plain}, but must not be negative. Pass 0 or more.")
    return plain


def paired(
    weights: Iterable[float], values: Iterable[float], where: str = "", *, signed: bool = False
) -> tuple[list[float], list[float]]:
    """Check one weight and one value per item; `signed` admits negative values."""
    sizes = _entries(weights, f"weights{where}", signed=False)
    gains = _entries(values, f"values{where}", signed=signed)
    if len(sizes) != len(gains):
        raise ValueError(
            f"weights{where} has {len(sizes)} entries and values{where} has {len(gains)}, "
            "but the lengths must match. Give every item one of each."
        )
    return sizes, gains


def _entries(given: Iterable[float], name: str, *, signed: bool) -> list[float]:
    if not isinstance(given, Iterable):
        raise TypeError(f"{name} is {given!r}, but must hold numbers. Pass a list.")
    # The full check costs more than most solves, so the plainly valid entries skip it.
    return [
        entry
        if type(entry) in (int, float) and 0 <= entry < math.inf
        else number(entry, f"{name}[{i}]", signed=signed)
        for i, entry in enumerate(given)
    ]


def total(terms: Sequence[float]) -> float:
    """Returns the sum: exact for ints, correctly rounded for floats."""
    return sum(terms) if all(isinstance(term, int) for term in terms) else math.fsum(terms)


def whole(weights: Sequence[float], capacity: float) -> tuple[list[int], int]:
    """Scale weights and capacity to integers, keeping exactly the same subsets feasible.

    A float is an integer over a power of two, so the largest denominator clears them all.
    """
    ratios = [weight.as_integer_ratio() for weight in weights]
    scale = max((below for _, below in ratios), default=1)
    top, bottom = capacity.as_integer_ratio()
    return [above * (scale // below) for above, below in ratios], top * scale // bottom


def check_resolution(resolution: int) -> None:
    """Refuse a table width that `columns` cannot use."""
    if not isinstance(resolution, int) or resolution < 1:
        raise ValueError(
            f"resolution is {resolution!r}, but must be a positive integer. "
            "Pass the most columns that the table may have, or leave it out."
        )


def columns(weights: Sequence[int], capacity: int, resolution: int) -> tuple[list[int], int]:
    """Express an instance in at most `resolution` table columns.

    Nothing is lost if the capacity is at most `resolution` times the weights' common divisor.
    Otherwise weights round up, so whatever fits the table also fits the capacity.
    """
    unit = math.gcd(*weights) or 1
    width = capacity // unit
    if width <= resolution:
        return [weight // unit for weight in weights], width
    return [-(-(weight // unit) * resolution // width) for weight in weights], resolution
