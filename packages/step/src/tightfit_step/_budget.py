"""The user's budget or total, and the part of it that a runtime needs for itself."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Literal


@dataclass(frozen=True)
class Budget:
    """A budget as the user gave it, before any graph or device is known.

    ``value`` is a whole number of bytes for ``bytes`` and ``total``, 0.5 for a ``fraction`` of 50%,
    and 0 for ``min`` and ``auto``. ``str(budget)`` parses back to the same value.
    """

    kind: Literal["bytes", "fraction", "min", "auto", "total"]
    value: int | float = 0

    def __str__(self) -> str:
        if self.kind in ("bytes", "total"):
            return spell_size(int(self.value))
        if self.kind == "fraction":
            return f"{(Decimal(str(self.value)) * 100).normalize():f}%"
        return self.kind


@dataclass(frozen=True)
class Overhead:
    """What a runtime keeps back from a budget. The default takes nothing."""

    workspace: int = 0
    """The most that one op allocates inside itself, where the runtime cannot see it."""
    rest: int = 0
    """Copies of the batch and of incoming gradients, results on their way in, and padding."""
    packing: int = 100
    """What the runtime holds for a plan, in percent of that plan's peak."""

    def __or__(self, other: "Overhead") -> "Overhead":
        """Returns an overhead that covers both."""
        return Overhead(
            max(self.workspace, other.workspace),
            max(self.rest, other.rest),
            max(self.packing, other.packing),
        )

    def allowance(self, budget: int) -> int:
        """Returns the bytes that plans may use, so that the runtime's own memory still fits."""
        return max(0, (budget - self.workspace - self.rest) * 100 // self.packing)

    def gross(self, planned: int) -> int:
        """Returns the least budget whose allowance is `planned`."""
        return -(-planned * self.packing // 100) + self.workspace + self.rest


def spell_size(size: int) -> str:
    """Returns the exact size as a spec stores it, in the largest binary unit that divides it."""
    for unit, shift in ("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10):
        count, rest = divmod(size, 1 << shift)
        if count and not rest:
            return f"{count}{unit}"
    return f"{size}B"
