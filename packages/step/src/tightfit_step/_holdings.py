"""A running count of tensors that outlast a step, by kind and device. It keeps none alive."""

import weakref
from collections import Counter
from collections.abc import Iterable

import torch

from tightfit_step import _torch


class Holdings:
    def __init__(self) -> None:
        self.bytes: Counter[tuple[str, torch.device]] = Counter()
        self.lost: set[str] = set()
        """The kinds of which some memory has been freed, perhaps for new memory in its place."""
        self._watches: dict[int, weakref.ref[torch.UntypedStorage]] = {}

    def add(self, kind: str, values: Iterable[object]) -> None:
        """Memory that has been counted stays of the kind that it was."""
        for tensor in _torch.dense_parts(values):
            if id(storage := tensor.untyped_storage()) not in self._watches:
                self._count(storage, (kind, tensor.device))

    def _count(self, storage: torch.UntypedStorage, where: tuple[str, torch.device]) -> None:
        key, size = id(storage), storage.nbytes()

        def release(_: object) -> None:
            self.bytes[where] -= size
            self.lost.add(where[0])
            del self._watches[key]

        self._watches[key] = weakref.ref(storage, release)
        self.bytes[where] += size
