"""A running count of the memory of some tensors, which keeps none of them alive."""

import weakref
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any

import torch

_Ref = weakref.ref[torch.UntypedStorage]


class LiveStorages:
    """Counts each storage once, under the label that it was first added with, until it is freed."""

    def __init__(self) -> None:
        self.lost: set[Hashable] = set()
        """The labels under which memory has been freed. The owner clears it."""
        self._bytes: Counter[tuple[Hashable, torch.device]] = Counter()
        self._counted: dict[_Ref, tuple[Hashable, torch.device, int]] = {}
        self._freed: list[_Ref] = []

    def add(self, label: Hashable, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            self._add(label, tensor.untyped_storage(), tensor.device)

    def add_living(self, label: Hashable, other: "LiveStorages") -> None:
        for storage, _ in other.living():
            self._add(label, storage, storage.device)

    def _add(self, label: Hashable, storage: torch.UntypedStorage, device: torch.device) -> None:
        if (key := weakref.ref(storage, self._freed.append)) not in self._counted:
            self._counted[key] = label, device, storage.nbytes()
            self._bytes[label, device] = self._bytes.get((label, device), 0) + storage.nbytes()

    def __contains__(self, storage: torch.UntypedStorage) -> bool:
        return weakref.ref(storage) in self._counted

    def __len__(self) -> int:
        self.bytes()
        return len(self._counted)

    def living(self) -> list[tuple[torch.UntypedStorage, Any]]:
        """Returns each storage that is alive, with its label."""
        pairs = ((key(), counted[0]) for key, counted in list(self._counted.items()))
        return [(storage, label) for storage, label in pairs if storage is not None]

    def bytes(self) -> Counter[tuple[Hashable, torch.device]]:
        """Returns the bytes that are alive now, by label and device."""
        while self._freed:
            if counted := self._counted.pop(self._freed.pop(), None):
                self._bytes[counted[:2]] -= counted[2]
                self.lost.add(counted[0])
        return self._bytes
