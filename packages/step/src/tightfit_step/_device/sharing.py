"""Keeps CUDA tensors shareable between processes after expandable segments have been turned on.

The process that receives a tensor in such a segment opens it with `pidfd_getfd`, which containers
forbid by default. There a tensor moves to a fixed segment when it is first shared, much as one on
the CPU moves to shared memory.
"""

import ctypes
import errno
from collections.abc import Callable
from typing import Any

import torch

from tightfit_step import _torch
from tightfit_step._patches import release_patches, replace_attribute

_PIDFD_GETFD = 438
"""The number of that system call, on every architecture that CUDA supports."""


def keep_tensors_shareable() -> None:
    if not _may_take_descriptors():
        replace_attribute(keep_tensors_shareable, *_torch.SHARING, _moving_first)


def stop_if_all_are_shareable() -> None:
    """Undoes that, unless tensors still lie in expandable segments."""
    if not any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot()):
        release_patches(keep_tensors_shareable)


def _may_take_descriptors() -> bool:
    """True if the kernel allows the system call, in which case it rejects only the arguments."""
    ctypes.CDLL(None, use_errno=True).syscall(_PIDFD_GETFD, -1, -1, 0)
    return ctypes.get_errno() == errno.EBADF


def _moving_first(share: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def moved_and_shared(storage: Any) -> Any:
        _move_to_fixed_segment(storage)
        return share(storage)

    return moved_and_shared


def _move_to_fixed_segment(storage: Any) -> None:
    expandable = (each for each in torch.cuda.memory_snapshot() if each["is_expandable"])
    if any(0 <= storage.data_ptr() - each["address"] < each["total_size"] for each in expandable):
        settings = _torch.allocator_settings()["PYTORCH_CUDA_ALLOC_CONF"]
        _torch.set_allocator_settings("expandable_segments:False")
        try:
            storage.resize_(storage.nbytes())  # On CUDA this always allocates anew, and copies.
        finally:
            _torch.set_allocator_settings(settings)
