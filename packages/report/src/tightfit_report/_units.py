"""Quantities as people read them."""

_SIZES = (("GiB", 2**30, 2), ("MiB", 2**20, 1), ("KiB", 2**10, 1), ("B", 1, 0))
_FLOPS = (("TFLOP", 10**12), ("GFLOP", 10**9), ("MFLOP", 10**6), ("FLOP", 1))


def size_unit(size: int) -> tuple[str, int, int]:
    """The name, the bytes and the decimals of the unit that suits `size`."""
    return next((unit for unit in _SIZES if abs(size) >= unit[1]), _SIZES[-1])


def format_size(size: int) -> str:
    """Bytes, rounded in a binary unit: `1.50 GiB`."""
    name, scale, decimals = size_unit(size)
    return f"{size / scale:.{decimals}f} {name}"


def format_flops(flops: int) -> str:
    name, scale = next((unit for unit in _FLOPS if flops >= unit[1]), _FLOPS[-1])
    return f"{flops / scale:,.{0 if scale == 1 else 1}f} {name}"


def share(part: float, whole: float) -> str:
    return f"{part / whole if whole else 0:z.1%}"
