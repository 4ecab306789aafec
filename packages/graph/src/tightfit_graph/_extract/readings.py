"""What ops were measured to need, kept from one set of sizes for the next."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

from tightfit_graph._extract.trial import Reading

_NEAR = 1.5
"""A reading serves a call whose tensors are up to this many times as large or as small."""


class Readings:
    """Lets a graph be priced at a new size without running its ops again.

    A workspace is taken never to shrink as the tensors grow, nor to grow faster than they do.
    """

    def __init__(self) -> None:
        self.exact: dict[str, Reading | None] = {}
        """By the op and the shapes of its arguments."""
        self.bodies: dict[Hashable, int] = {}
        """The peak of each loop body whose sizes are fixed."""
        self._by_size = defaultdict[Hashable, dict[int, Reading]](dict)

    def add(self, call: Hashable, size: int, results: int, reading: Reading) -> None:
        """Notes a `call` of symbolic sizes, whose tensors have `size` bytes with its `results`."""
        excess = max(sum(reading.results) - results, 0)
        self._by_size[call][size] = Reading(reading.workspace + excess, (), reading.seconds)

    def near(self, call: Hashable, size: int) -> Reading | None:
        """Returns a bound for the call at this size, if it has been measured at one near it."""
        known = self._by_size[call]
        if not (near := [n for n in known if n <= _NEAR * size and size <= _NEAR * n]):
            return None
        best = min(near, key=lambda n: known[n].workspace * max(size / max(n, 1), 1))
        reading, growth = known[best], size / max(best, 1)
        return replace(
            reading,
            workspace=int(reading.workspace * max(growth, 1)),
            seconds=reading.seconds and reading.seconds * growth,
        )
