"""Moves a job's tensors between its device and the pool."""

import mmap
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import torch

from tightfit_graph import Copier, is_away, pool_of, release_host, shape_away
from tightfit_step import _torch
from tightfit_step._torch.offload import unversioned

SMALLEST = 2**16
"""A smaller weight never leaves the device. So whole pages waste at most a sixteenth."""
_SMALLEST_STATE = 2**14


class Host:
    """One job's use of the pool, which may hold `limit` bytes for the whole process."""

    def __init__(self, device: torch.device, is_real: bool) -> None:
        self.device, self.is_real, self.limit = device, is_real, 0
        self.pool, self.copier = pool_of(device), Copier(device, is_real)
        self._lasting = torch.cuda.Stream(device) if is_real and device.type == "cuda" else None

    def lasting_like(self, like: torch.Tensor) -> torch.Tensor:
        """Returns a tensor on the device that will outlive many steps.

        The allocator has segments for each stream. So these lie together, and not each in a page
        of its own among the weights that come and go. Nothing ever runs on that stream.
        """
        with torch.cuda.stream(self._lasting) if self._lasting else nullcontext():
            return torch.empty_like(like, device=self.device)

    def empty_like(self, like: torch.Tensor) -> torch.Tensor:
        if _torch.is_fake(like):
            return shape_away(like)
        # Parked values were planned within the limit, but not the rest of each weight's last page.
        is_full = self.pool.used + like.nbytes + mmap.PAGESIZE > self.limit
        return self.pool.empty_like(like, self.limit + (release_host() if is_full else 0))

    def is_here(self, tensor: torch.Tensor) -> bool:
        return tensor.device == self.device and not is_away(tensor)

    def moved(self, tensor: torch.Tensor, away: bool, is_lasting: bool = True) -> torch.Tensor:
        """Returns the tensor in the pool or on the device. The copy, if it takes one, is over."""
        if is_away(tensor) if away else self.is_here(tensor):
            return tensor
        source = unversioned(tensor)
        if not (away or is_lasting):
            return source.to(self.device, copy=True)
        made = self.empty_like(source) if away else self.lasting_like(source)
        return made.copy_(source)

    def move_weight(self, weight: torch.Tensor, away: bool) -> None:
        """Moves a parameter and its gradient, in place."""
        gradient = None if weight.grad is None else self.moved(weight.grad, away, is_lasting=False)
        if (data := self.moved(weight, away)) is not weight:
            weight.grad, weight.data = None, data
        weight.grad = gradient

    def move_state(self, state: dict[str, Any], group: Mapping[str, Any], away: bool) -> None:
        """Moves one parameter's optimizer state. Its small parts are always on the device."""
        for key, value in tensors_of(state):
            if key != "step" or group.get("fused") or group.get("capturable"):
                state[key] = self.moved(value, away and is_large(value))


def is_large(state: torch.Tensor) -> bool:
    return state.nbytes >= _SMALLEST_STATE


def tensors_of(state: Mapping[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields the parts of a parameter's state that can move. The driver moves paged ones itself."""
    for key, value in list(state.items()):
        is_plain = isinstance(value, torch.Tensor) and _torch.plain_tensors(value)
        if is_plain and not getattr(value, "is_paged", False):
            yield key, value
