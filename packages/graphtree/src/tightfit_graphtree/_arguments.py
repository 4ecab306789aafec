"""The inputs of one call: their shape key, their addresses, and letting go of them."""

from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any

import torch

from tightfit_graphtree._memory.arena import Arena, Lease
from tightfit_graphtree._view import PLAIN, View, is_plain

SCALARS = (int, float, bool, str, type(None), torch.dtype, torch.device, torch.Generator)
VECTOR_BYTES = 16  # compiled code and libraries take another path for less aligned inputs

Cluster = tuple[tuple[int, int], ...]
"""Inputs that overlap in memory: the position of each, and its distance from the lowest."""


class Arguments:
    """The inputs of one call. Building it empties the caller's list, as a boxed callable must."""

    def __init__(self, inputs: list[Any]) -> None:
        self.values = values = inputs.copy()
        inputs.clear()
        self.objection: str | None = None
        self.addresses = addresses = [0] * len(values)  # 0: not a tensor, or an empty one
        tracking = torch.is_grad_enabled()
        key: list[Any] = [tracking, torch.is_inference_mode_enabled(), *_autocast()]
        for position, value in enumerate(values):
            if type(value) in PLAIN and value.layout is torch.strided and not value.is_nested:
                addresses[position] = address = value.data_ptr()
                dtype = value.dtype
                key.append(
                    (value.shape, value.stride(), dtype, value.device, not address % VECTOR_BYTES)
                )
                if tracking and value.requires_grad:
                    self.objection = f"input {position} requires a gradient and autograd is on"
                elif dtype.is_complex and not is_plain(value):
                    self.objection = f"input {position} is a lazy conjugate"
            elif isinstance(value, SCALARS):
                # `hex` tells -0.0 from 0.0, and lets NaN equal itself.
                key.append((type(value), value.hex() if isinstance(value, float) else value))
            else:
                kind = value.layout if type(value) in PLAIN else type(value).__name__
                self.objection = f"input {position} is a {kind}, not a dense tensor or a scalar"
        self.key: Hashable = (*key, self.objection)
        self._released: list[tuple[int, Lease, torch.dtype, torch.Size, tuple[int, ...]]] = []

    def tensors(self) -> list[int]:
        """The positions of the tensors that have elements."""
        return [position for position, address in enumerate(self.addresses) if address]

    def take(self) -> list[Any]:
        values, self.values = self.values, []
        return values

    def release(self, positions: Iterable[int], arena: Arena) -> dict[int, Lease]:
        """Drops the inputs in the arena. That ends unshared leases, but keeps the data."""
        leases = {}
        for position in positions:
            tensor = self.values[position]
            if (lease := arena.lease_of(tensor)) is not None:
                self._released.append(
                    (position, lease, tensor.dtype, tensor.shape, tensor.stride())
                )
                self.values[position] = None
                leases[position] = lease
        return leases

    def restore(self, arena: Arena) -> None:
        """Undoes `release`."""
        renewed: dict[int, torch.UntypedStorage] = {}
        for position, lease, dtype, shape, stride in self._released:
            storage = renewed.get(lease.start, lease.storage())
            if storage is None:
                storage = renewed[lease.start] = arena.lease(
                    lease.start, lease.stop - lease.start, lease.owner, lease.buffer, lease.step
                )
            view = View(dtype, shape, stride, self.addresses[position] - lease.start)
            self.values[position] = view.on(storage)
        self._released.clear()


def clusters(
    addresses: Sequence[int], spans: dict[int, int], written: Collection[int]
) -> frozenset[Cluster]:
    """Returns the groups of overlapping inputs in which a write to one can change another."""
    groups: list[list[int]] = []
    reach = 0
    for position in sorted(spans, key=addresses.__getitem__):
        if addresses[position] >= reach:
            groups.append([])
        groups[-1].append(position)
        reach = max(reach, addresses[position] + spans[position])
    return frozenset(
        tuple((position, addresses[position] - addresses[group[0]]) for position in group)
        for group in groups
        if len(group) > 1 and any(position in written for position in group)
    )


def _autocast() -> list[torch.dtype | None]:
    return [
        torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        for kind in ("cpu", "cuda")
    ]
