"""A memory meter for steps that communicate over gloo.

Gloo frees tensors on its own threads, which the profiler does not see. This reads glibc's count of
the bytes in use whenever a call returns. It misses what an op allocates and frees within itself.
"""

import ctypes
import gc
import sys
from collections.abc import Callable

import torch


class _Totals(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t)
        for name in ("_0", "_1", "_2", "_3", "mapped", "_5", "_6", "in_arenas", "_8", "_9")
    ]


def heap_peak(step: Callable[[], object]) -> tuple[int, int]:
    """The most that a warmed CPU `step` held between ops, and what it holds with its result."""
    totals = getattr(ctypes.PyDLL(None), "mallinfo2", None) if sys.platform == "linux" else None
    if totals is None:
        raise OSError("This meter needs Linux with glibc 2.33 or later. Use `peak` elsewhere.")
    totals.restype = _Totals

    def in_use() -> int:
        now = totals()
        return int(now.mapped + now.in_arenas)

    def sample(_frame: object, event: str, _argument: object) -> None:
        nonlocal most
        if event == "c_return" or event == "return":
            most = max(most, in_use())

    gc.collect()
    most = start = in_use()
    profiler = sys.getprofile()
    sys.setprofile(torch.compiler.disable(sample))
    try:
        result = step()
    finally:
        sys.setprofile(profiler)
    held = in_use()
    del result
    return most - start, held - start
