"""The memory of uncompiled code, measured at some sizes and bounded at the others."""

import math

_NEAR = 1.15
"""A measurement serves sizes down to this many times as small, so those are not measured."""
_STEEPER = 0.25
"""Memory may grow faster than it has so far, by this much in the exponent."""


class Anchors:
    """Bytes by the size of the code's input. They are taken never to fall as that grows.

    `power` is how fast they may grow while only one size is known: 2 where there may be attention.
    """

    def __init__(self, power: float = 1.0) -> None:
        self._power, self._bytes = power, dict[int, int]()

    def __bool__(self) -> bool:
        return bool(self._bytes)

    def add(self, size: int, measured: int) -> None:
        self._bytes[size] = max(measured, self._bytes.get(size, 0))

    def covers(self, size: int) -> bool:
        return any(size <= known <= _NEAR * size for known in self._bytes)

    def least(self, size: int) -> int:
        """Returns what the code is known to need at this size."""
        return max((n for known, n in self._bytes.items() if known <= size), default=0)

    def most(self, size: int) -> int:
        """Returns what to leave room for at this size."""
        if not self._bytes:
            return 0
        if above := [known for known in self._bytes if known >= size]:
            return max(self._bytes[min(above)], self.least(size))
        top, power = max(self._bytes), self._power
        if below := [known for known, n in self._bytes.items() if 0 < _NEAR * known < top and n]:
            rise = max(self._bytes[top] / self._bytes[max(below)], 1)
            power = min(math.log(rise) / math.log(top / max(below)) + _STEEPER, 2)
        return int(self.least(size) * (size / max(top, 1)) ** power)
