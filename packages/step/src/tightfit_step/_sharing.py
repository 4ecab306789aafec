"""Keeps CUDA tensors shareable between processes after expandable segments have been turned on.

The process that receives a tensor in such a segment opens it with `pidfd_getfd`, which containers
forbid by default. There a tensor moves to a fixed segment when it is first shared, much as one on
the CPU moves to shared memory.
"""

import ctypes
import errno
from functools import cache
from typing import Any

import torch

from tightfit_step import _torch

_PIDFD_GETFD = 438
"""The number of that system call, on every architecture that CUDA supports."""


@cache
def keep_tensors_shareable() -> None:
    if not _may_take_descriptors():
        _torch.before_sharing_cuda_storage(_move_to_fixed_segment)


def _may_take_descriptors() -> bool:
    """A kernel that allows the call objects only to its arguments."""
    ctypes.CDLL(None, use_errno=True).syscall(_PIDFD_GETFD, -1, -1, 0)
    return ctypes.get_errno() == errno.EBADF


def _move_to_fixed_segment(storage: Any) -> None:
    if not _torch.allocator_settings().get("expandable_segments"):
        return
    expandable = (each for each in torch.cuda.memory_snapshot() if each["is_expandable"])
    if any(0 <= storage.data_ptr() - each["address"] < each["total_size"] for each in expandable):
        _torch.set_allocator_settings("expandable_segments:False")
        try:
            storage.resize_(storage.nbytes())  # On CUDA this always allocates anew, and copies.
        finally:
            _torch.set_allocator_settings("expandable_segments:True")
