"""Sizes in bytes as people read and type them."""

import math

_UNITS = (("GiB", 2**30, 2), ("MiB", 2**20, 1), ("KiB", 2**10, 1), ("B", 1, 0))


def size_unit(size: int) -> tuple[str, int, int]:
    """Returns the name, the bytes and the decimals of the unit that suits `size`."""
    return next((unit for unit in _UNITS if abs(size) >= unit[1]), _UNITS[-1])


def format_size(size: int, *, round_up: bool = False) -> str:
    """Returns bytes rounded in a binary unit: `1.50 GiB`."""
    name, scale, decimals = size_unit(size)
    count = math.ceil(size * 10**decimals / scale) / 10**decimals if round_up else size / scale
    return f"{count:.{decimals}f} {name}"
