"""Decides which inputs a recording reads in place, and which it copies into the arena."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tightfit_graphtree import _torch
from tightfit_graphtree._arguments import VECTOR_BYTES, Arguments, Cluster, clusters
from tightfit_graphtree._trace import Trace
from tightfit_graphtree._view import View, by_address

_REMEMBERED_ADDRESSES = 4096  # for each storage: a data set's rows, or a flat buffer's weights


class Residents:
    """Tells inputs that keep their address, like weights, from those that do not, like batches."""

    def __init__(self) -> None:
        self._since = weakref.WeakKeyDictionary[torch.UntypedStorage, dict[int, int]]()
        self._parameters = weakref.WeakSet[torch.UntypedStorage]()

    def note(self, arguments: Arguments, step: int) -> None:
        for position in arguments.tensors():
            tensor = arguments.values[position]
            seen = self._since.setdefault(tensor.untyped_storage(), {})
            if len(seen) < _REMEMBERED_ADDRESSES:
                seen.setdefault(arguments.addresses[position], step)
            if isinstance(tensor, torch.nn.Parameter):
                self._parameters.add(tensor.untyped_storage())

    def is_parameter(self, storage: torch.UntypedStorage) -> bool:
        return storage in self._parameters

    def stays(self, tensor: torch.Tensor, step: int, trust_parameters: bool) -> bool:
        storage = tensor.untyped_storage()
        since = self._since.get(storage, {}).get(tensor.data_ptr(), step)
        return since < step or (trust_parameters and storage in self._parameters)


@dataclass(frozen=True)
class Slot:
    """Room for one copied input, or for several that must go on overlapping."""

    members: Cluster
    nbytes: int


@dataclass(frozen=True)
class Staging:
    fixed: tuple[int, ...]
    slots: tuple[Slot, ...]
    spans: dict[int, int]
    clusters: frozenset[Cluster]


def stage(arguments: Arguments, trace: Trace, stays: Callable[[torch.Tensor], bool]) -> Staging:
    spans = {at: View.of(arguments.values[at]).span for at in arguments.tensors()}
    tangled = clusters(arguments.addresses, spans, trace.written)
    grouped = {position for cluster in tangled for position, _ in cluster}
    groups = [*sorted(tangled), *(((at, 0),) for at in spans if at not in grouped)]
    fixed: list[int] = []
    slots = []
    for group in groups:
        positions = [position for position, _ in group]
        if trace.pinned.intersection(positions) or all(
            stays(arguments.values[position]) for position in positions
        ):
            fixed += positions
            continue
        # A copy is as misaligned as its original, so the callable takes the path it warmed up on.
        skew = arguments.addresses[positions[0]] % VECTOR_BYTES
        members = tuple((position, skew + distance) for position, distance in group)
        slots.append(Slot(members, max(start + spans[at] for at, start in members)))
    return Staging(tuple(fixed), tuple(slots), spans, tangled)


def stand_ins(values: Sequence[Any], copies: Mapping[int, int]) -> list[Any]:
    """Returns views at the addresses where a replay finds its inputs. They own no memory."""
    result = list(values)
    for position, value in enumerate(values):
        if position in copies:
            view = View(value.dtype, tuple(value.shape), value.stride(), 0)
            result[position] = view.on(_torch.storage_at(copies[position], view.span, value.device))
        elif isinstance(value, torch.Tensor) and value.numel():
            result[position] = by_address(value)
    return result
