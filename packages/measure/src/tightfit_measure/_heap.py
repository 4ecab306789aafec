"""A memory meter for steps that communicate over gloo.

Gloo frees tensors on its own threads, which the profiler does not see. This reads glibc's count of
the bytes in use whenever an op or a native call returns. It misses what an op allocates and frees
within itself, and includes some tens of KiB that Python and gloo take for themselves.
"""

import builtins
import ctypes
import gc
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType

import torch

_OP_CALL = type(torch.ops.aten.mm.default).__call__.__code__

_LETTING_GO = 0.01
"""Seconds to wait for gloo's thread, which frees its buffers only after reporting completion."""


@dataclass(frozen=True)
class HeapReading:
    """Bytes above what was in use before the step."""

    peak: int  # includes gloo's own buffers, as far as a sample happened to catch them
    between_ops: int  # the peak while no functional collective is under way, which is repeatable
    held: int  # at the end, while the step's result is alive


class _Totals(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t)
        for name in ("_0", "_1", "_2", "_3", "mapped", "_5", "_6", "in_arenas", "_8", "_9")
    ]


def heap_peak(step: Callable[[], object]) -> HeapReading:
    """Runs a warmed CPU `step` once."""
    totals = getattr(ctypes.PyDLL(None), "mallinfo2", None) if sys.platform == "linux" else None
    if totals is None:
        raise OSError("This meter needs Linux with glibc 2.33 or later. Use `peak` elsewhere.")
    totals.restype = _Totals

    def in_use() -> int:
        now = totals()
        return int(now.mapped + now.in_arenas)

    most = most_at_rest = 0
    is_at_rest = True

    def sample(frame: FrameType, event: str, called: object) -> None:
        nonlocal most, most_at_rest, is_at_rest
        op = frame.f_locals["self"].name() if frame.f_code is _OP_CALL else ""
        if op.startswith("_c10d_functional::"):
            is_at_rest = event == "return" and "wait" in op
            if is_at_rest:
                most = max(most, in_use())
                time.sleep(_LETTING_GO)
        if (op and event == "return") or (event == "c_return" and not _is_pythons(called)):
            now = in_use()
            most, most_at_rest = max(most, now), max(most_at_rest, now * is_at_rest)

    gc.collect()
    most = most_at_rest = start = in_use()
    profiler = sys.getprofile()
    sys.setprofile(torch.compiler.disable(sample))
    try:
        result = step()
    finally:
        sys.setprofile(profiler)
    time.sleep(_LETTING_GO)
    held = in_use()
    del result
    return HeapReading(most - start, most_at_rest - start, held - start)


def _is_pythons(function: object) -> bool:
    """True for builtins such as `len` and `dict.get`. Sampling is slow, so it skips those."""
    owner = getattr(function, "__self__", None)
    return owner is builtins or isinstance(owner, dict | list | set | tuple | str)
