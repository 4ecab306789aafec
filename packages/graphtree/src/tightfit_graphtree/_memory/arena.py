"""The memory that all recordings on one device share, and which parts of it are alive.

A tensor handed to the caller gets a storage of its own, sliced from a segment. That storage lives
as long as any view or saved tensor does, and a weak reference to it ends the lease.
"""

import itertools
import weakref
from bisect import bisect_right
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import torch

from tightfit_graphtree import _torch
from tightfit_graphtree._memory.device import Device
from tightfit_graphtree._memory.packing import Range

POISON = 0xFF  # NaN in the usual floating-point types, and -1 in the signed integers


class Lease(NamedTuple):
    start: int
    stop: int
    storage: weakref.ref[torch.UntypedStorage]
    owner: Hashable
    buffer: int
    step: int


class Arena:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.segments: list[torch.Tensor] = []
        self.ranges: list[Range] = []
        self.ideal = 0  # the size of one segment that would serve every recording
        self.rebuilds = 0
        self._storages: list[torch.UntypedStorage] = []
        self._leases: dict[int, Lease] = {}

    @property
    def nbytes(self) -> int:
        return sum(stop - start for start, stop in self.ranges)

    def aligned(self, nbytes: int) -> int:
        return -(-nbytes // self.device.alignment) * self.device.alignment

    def grow(self, nbytes: int) -> int:
        """Adds a segment and returns its address."""
        with torch.inference_mode(False):
            segment = self.device.allocate(nbytes)
        start = segment.data_ptr()
        index = bisect_right(self.ranges, (start, start))
        self.segments.insert(index, segment)
        self.ranges.insert(index, (start, start + nbytes))
        self._storages.insert(index, segment.untyped_storage())
        return start

    def clear(self) -> None:
        """Drops every segment. A segment that holds a live tensor is freed with that tensor."""
        self.device.release()
        self.segments, self.ranges, self._storages, self._leases = [], [], [], {}

    def lease(
        self, start: int, nbytes: int, owner: Hashable, buffer: int, step: int
    ) -> torch.UntypedStorage:
        index = self._segment_of(start)
        first = start - self.ranges[index][0]
        storage = _torch.storage_slice(self._storages[index], slice(first, first + nbytes))
        leases = self._leases

        def end(watch: object) -> None:
            if (lease := leases.get(start)) is not None and lease.storage is watch:
                del leases[start]

        watch = weakref.ref(storage, end)
        leases[start] = Lease(start, start + nbytes, watch, owner, buffer, step)
        return storage

    def lease_of(self, tensor: torch.Tensor) -> Lease | None:
        return self._leases.get(tensor.untyped_storage().data_ptr())

    def live(self) -> list[Lease]:
        return list(self._leases.copy().values())  # a lease may end on any thread, at any time

    def is_free(self, starts: Sequence[int], stops: Sequence[int]) -> bool:
        """True if no live tensor overlaps these sorted, disjoint ranges."""
        count = len(starts)
        for lease in self.live():
            index = bisect_right(stops, lease.start)
            if index < count and starts[index] < lease.stop:
                return False
        return True

    def smallest_gap(self, nbytes: int) -> int | None:
        fits = [(stop - start, start) for start, stop in self._gaps() if stop - start >= nbytes]
        return min(fits)[1] if fits else None

    def poison(self) -> None:
        """Overwrites every byte that no live tensor owns."""
        for start, stop in self._gaps():
            index = self._segment_of(start)
            base = self.ranges[index][0]
            self.segments[index][start - base : stop - base].fill_(POISON)

    def audit(self) -> None:
        """Raises unless every live tensor is at its leased address and overlaps no other."""
        live = sorted(self.live(), key=lambda lease: lease.start)
        for lease in live:
            storage = lease.storage()
            inside = any(start <= lease.start and lease.stop <= stop for start, stop in self.ranges)
            if not inside or (storage is not None and storage.data_ptr() != lease.start):
                raise RuntimeError(f"The live tensor at {lease.start:#x} has left the arena.")
        for low, high in itertools.pairwise(live):
            if high.start < low.stop:
                raise RuntimeError(f"Live tensors at {low.start:#x} and {high.start:#x} overlap.")

    def _segment_of(self, address: int) -> int:
        return bisect_right(self.ranges, (address + 1,)) - 1

    def _gaps(self) -> Iterator[Range]:
        live = sorted((lease.start, lease.stop) for lease in self.live())
        for start, stop in self.ranges:
            floor = start
            for low, high in live:
                if start <= low < stop:
                    if floor < low:
                        yield floor, low
                    floor = max(floor, self.aligned(high))
            if floor < stop:
                yield floor, stop
