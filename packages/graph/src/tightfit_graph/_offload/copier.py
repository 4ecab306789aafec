"""Copies whole tensors between a device and the pool. A card has a side stream each way.

A copy starts after all the work that is queued on the caller's stream, and that stream waits for it
when the result is called. So two copies of one tensor are in order if the first was waited for.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tightfit_graph._offload.pinned import Flight
from tightfit_graph._offload.space import Wait

ADDING = 2**23
"""The bytes of a card's memory through which a tensor on the host is added to, a part at a time."""


class Copier:
    def __init__(self, device: torch.device, is_real: bool = True) -> None:
        self.fetched = self.sent = 0
        """The bytes that have been copied to the device, and from it."""
        self._device, self._is_card = device, is_real and device.type == "cuda"
        self._streams = [torch.cuda.Stream(device) for _ in range(2 * self._is_card)]
        self._sums: torch.Tensor | None = None

    def fetch(self, near: torch.Tensor, far: torch.Tensor) -> Wait:
        self.fetched += far.nbytes
        with self._beside(0, near, far) as wait:
            near.copy_(far, non_blocking=True)
        return wait

    def send(self, near: torch.Tensor, far: torch.Tensor) -> Wait:
        self.sent += far.nbytes
        with self._beside(1, near, far) as wait:
            far.copy_(near, non_blocking=True)
        return wait

    def add(self, near: torch.Tensor, far: torch.Tensor) -> Wait:
        """Adds a tensor to one on the host. A card does the sum, behind all that it has sent."""
        self.fetched, self.sent = self.fetched + far.nbytes, self.sent + far.nbytes
        if not self._is_card:
            far.add_(near)
            return _nothing
        if near.stride() != far.stride():
            near = near.new_empty_strided(far.shape, far.stride()).copy_(near)
        if self._sums is None:
            self._sums = torch.empty(ADDING, dtype=torch.uint8, device=self._device)
        sums = self._sums.view(near.dtype)
        terms, totals = (x.as_strided([x.numel()], [1]).split(len(sums)) for x in (near, far))
        with self._beside(1, near, far, sums) as wait:
            for term, total in zip(terms, totals, strict=True):
                part = sums[: len(total)].copy_(total, non_blocking=True)
                total.copy_(part.add_(term), non_blocking=True)
        return wait

    def finish(self) -> None:
        """Has the host wait for every copy, so that the script may use the pool's tensors."""
        for stream in self._streams:
            stream.synchronize()
        self._sums = None

    @contextmanager
    def _beside(self, way: int, *tensors: torch.Tensor) -> Iterator[Wait]:
        if not self._is_card:
            yield _nothing
            return
        own, side = torch.cuda.current_stream(self._device), self._streams[way]
        side.wait_stream(own)
        flight = Flight(own, *tensors)
        try:
            with torch.cuda.stream(side):
                yield flight
        finally:
            flight.event.record(side)


def _nothing() -> None:
    """The wait for a copy that is over already."""
