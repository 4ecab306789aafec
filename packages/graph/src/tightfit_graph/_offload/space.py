"""Allocates address ranges in an offload space. A value may be split, so no gap is wasted."""

import threading
from collections import deque
from collections.abc import Callable

Wait = Callable[[], object]
"""Makes the caller's later work wait for one copy. Until called, it keeps the tensor alive."""


class Space:
    """An allocator that takes the lowest free addresses, so it never grows past its peak use."""

    def __init__(self) -> None:
        self._holes, self._top = list[range](), 0
        self._returned, self._lock = deque[list[range]](), threading.Lock()

    @property
    def used(self) -> int:
        with self._lock:
            return self._collect()

    def take(self, size: int, limit: int) -> list[range]:
        with self._lock:
            if (used := self._collect()) + size > limit:
                raise RuntimeError(
                    f"Parking {size} bytes beside the {used} that are parked would exceed "
                    f"remat.host_budget, {limit} bytes. Each forward keeps its share until its "
                    "backward has run. Raise host_budget, or run the backwards sooner."
                )
            parts = []
            while size and self._holes:
                parts.append((hole := self._holes.pop(0))[:size])
                self._holes[:0] = filter(None, [hole[size:]])
                size -= len(parts[-1])
            self._top += size
            return parts + [range(self._top - size, self._top)] * bool(size)

    def give_back(self, parts: list[range]) -> None:
        """Frees `parts` without taking the lock, since the garbage collector may call this."""
        self._returned.append(parts)

    def _collect(self) -> int:
        free, self._holes = self._holes, []
        while self._returned:
            free += self._returned.popleft()
        for part in sorted(free, key=lambda part: part.start):
            is_joined = self._holes and self._holes[-1].stop == part.start
            self._holes.append(range((self._holes.pop() if is_joined else part).start, part.stop))
        return self._top - sum(map(len, self._holes))
