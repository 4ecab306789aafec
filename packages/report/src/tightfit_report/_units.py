"""Quantities as people read them."""

_FLOPS = (("TFLOP", 10**12), ("GFLOP", 10**9), ("MFLOP", 10**6), ("FLOP", 1))


def format_flops(flops: int) -> str:
    name, scale = next((unit for unit in _FLOPS if flops >= unit[1]), _FLOPS[-1])
    return f"{flops / scale:,.{0 if scale == 1 else 1}f} {name}"


def share(part: float, whole: float) -> str:
    return f"{part / whole if whole else 0:z.1%}"
