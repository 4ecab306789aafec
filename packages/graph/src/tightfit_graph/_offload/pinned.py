"""Offload space for a GPU: slabs of the pool's pinned memory, and a side stream that copies there.

A copy starts after all the work queued on the caller's stream. Its tensor is held until that stream
has been told to wait for the copy, so the allocator cannot reuse the block too soon.
"""

import mmap
import sys
import time
import weakref
from collections.abc import Iterator, Mapping

import torch

from tightfit_graph._offload.pool import Pool
from tightfit_graph._offload.space import Space, Wait

_LEAST_SLAB, _GROWTH = 2**20, 16
"""A slab has at least these bytes and a sixteenth of the earlier ones, so there are few."""
_SAMPLE, _COPIES = 2**22, 8
"""The size and count of timed copies. Each far outlasts its launch, and counts in step one."""


class Pinned:
    def __init__(self, pool: Pool) -> None:
        self.space, self._pool = Space(), pool
        self._slabs = list[torch.Tensor]()
        self._streams = dict[torch.device, torch.cuda.Stream]()
        self._latest: torch.cuda.Stream | None = None
        weakref.finalize(self, _give_back, self._slabs, self._streams).atexit = False

    @property
    def size(self) -> int:
        """The bytes that it has taken from the pool."""
        return sum(map(len, self._slabs))

    def copy(self, tensor: torch.Tensor, parts: list[range], *, out: bool, limit: int) -> Wait:
        """Starts copying a dense tensor's bytes to `parts` if `out`, or else from them."""
        self._grow(max((part.stop for part in parts), default=0), limit)
        if tensor.device not in self._streams:
            self._streams[tensor.device] = torch.cuda.Stream(tensor.device)
        own, side = torch.cuda.current_stream(tensor.device), self._streams[tensor.device]
        if self._latest not in (None, side):  # Another card's copies may have used these parts.
            side.wait_stream(self._latest)
        self._latest = side
        rest = tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
        side.wait_stream(own)
        flight = Flight(own, tensor)
        try:
            with torch.cuda.stream(side):
                for place in self._places(parts):
                    near, rest = rest[: len(place)], rest[len(place) :]
                    target, source = (place, near) if out else (near, place)
                    target.copy_(source, non_blocking=True)
        finally:
            flight.event.record(side)
        return flight

    @staticmethod
    def speed(device: torch.device) -> float:
        """Times a copy, and returns its bytes per second."""
        near = torch.empty(_SAMPLE, dtype=torch.uint8, device=device)
        far = Pool(is_card=True).empty_like(near, _SAMPLE)
        torch.cuda.synchronize(device)
        start = time.perf_counter()
        for target, source in [(far, near), (near, far)] * _COPIES:
            target.copy_(source, non_blocking=True)
        torch.cuda.synchronize(device)
        return 2 * _COPIES * _SAMPLE / (time.perf_counter() - start)

    def _grow(self, size: int, limit: int) -> None:
        if (held := self.size) < size:
            wanted = min(max(size - held, held // _GROWTH, _LEAST_SLAB), limit - held)
            wanted += -wanted % mmap.PAGESIZE
            slab = torch.empty(wanted, dtype=torch.uint8, device="meta")
            self._slabs.append(self._pool.empty_like(slab, sys.maxsize))

    def _places(self, parts: list[range]) -> Iterator[torch.Tensor]:
        for part in parts:
            start, stop = part.start, part.stop
            for slab in self._slabs:
                if start < len(slab) and stop > 0:
                    yield slab[max(start, 0) : stop]
                start, stop = start - len(slab), stop - len(slab)


def _give_back(
    slabs: list[torch.Tensor], streams: Mapping[torch.device, torch.cuda.Stream]
) -> None:
    """Returns the slabs to the pool, once no copy uses them."""
    for stream in streams.values():
        stream.synchronize()
    slabs.clear()


class Flight:
    """A copy in progress. If it is dropped, as after an error, the stream still waits for it."""

    def __init__(self, own: torch.cuda.Stream, *tensors: torch.Tensor) -> None:
        self.event = torch.cuda.Event()
        self._land = weakref.finalize(self, _land, own, self.event, tensors)
        self._land.atexit = False

    def __call__(self) -> None:
        self._land()


def _land(own: torch.cuda.Stream, event: torch.cuda.Event, _: object) -> None:
    own.wait_event(event)
