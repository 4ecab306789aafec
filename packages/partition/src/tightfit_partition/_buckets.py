"""The range of sizes that one plan covers.

A graph traced with symbolic sizes would run at any size without the backend hearing of it. So it is
planned at the top of a bucket, and planned again outside that bucket.
"""

import re
import warnings
from collections.abc import Mapping
from dataclasses import replace

from torch.fx import GraphModule

from tightfit_graph import Problem
from tightfit_partition import _torch

_ASSUMED = 1024
"""The value planned for when only the data decides a size and nothing bounds it."""


class Bucket:
    """The sizes that a graph's plan may be made for. Without a budget, only the traced ones."""

    def __init__(self, joint: GraphModule, problem: Problem, budgeted: bool) -> None:
        sized = " ".join(s.bytes for s in problem.storages if isinstance(s.bytes, str))
        names = set(re.findall(r"\w+", sized))
        symbols = [symbol for symbol in problem.symbols if symbol.name in names]
        self.unbounded = tuple(s.name for s in symbols if s.hint is None and s.most is None)
        self._traced = {s.name: _ASSUMED for s in problem.symbols} | problem.sizes()
        self._tops: dict[str, int] = {}
        self._hints = {s.name: s.hint for s in symbols if s.hint is not None}
        self._env = _torch.shape_env(joint)
        self.sized_by, self.pinned = frozenset(self._hints), set[str]()
        if not budgeted or not symbols:
            return
        declared = _torch.declared_symbols(self._env)
        for symbol in symbols:
            if symbol.name in declared and symbol.most is not None:
                self._traced[symbol.name] = symbol.most
            elif symbol.hint is not None:
                self._tops[symbol.name] = min(_round_up(symbol.hint), symbol.most or 2**62)
        self.pinned = {name for name in self._tops if self._ever_shrinks(problem, name)}
        self._tops |= {name: self._traced[name] for name in self.pinned}
        if self.unbounded:
            warnings.warn(
                f"The data decides the size {', '.join(self.unbounded)}, which has no upper bound. "
                f"The budget holds while it is at most {_ASSUMED}. Bound it with torch._check.",
                stacklevel=1,
            )

    def candidates(self) -> list[dict[str, int]]:
        """Returns the sizes to try in order: the bucket's top, then ever nearer the traced ones."""
        gaps = {name: top - self._traced[name] for name, top in self._tops.items()}
        found: list[dict[str, int]] = []
        for part in (1, 2, 8, 2**62):
            sizes = self._traced | {n: self._traced[n] + gap // part for n, gap in gaps.items()}
            found += [sizes] * (sizes not in found)
        return found

    def _ever_shrinks(self, problem: Problem, name: str) -> bool:
        """True if some value is larger at a smaller size, as `x[k:]` is. No top covers that."""
        hint, top = self._traced[name], self._tops[name]
        sketch = replace(
            problem, ops=(), storages=tuple({s.bytes: s for s in problem.storages}.values())
        )
        sizes = []
        for sample in sorted({min(2, hint), hint // 2 + 1, hint, top}):
            try:
                sizes.append([s.bytes for s in sketch.at(self._traced | {name: sample}).storages])
            except (ZeroDivisionError, ValueError):
                if sample == top:  # The graph cannot run there, as `x.view(n // 4, -1)` at 2.
                    return True
        return any(list(row) != sorted(row) for row in zip(*sizes, strict=True))

    def grown(self, largest: Mapping[int, int]) -> dict[str, int] | None:
        """Returns the sizes once each side has grown as `largest` says, or None if none does."""
        grown = {name: largest[hint] for name, hint in self._hints.items() if hint in largest}
        return self._traced | grown if grown else None

    def ranges(self, sizes: Mapping[str, int], recomputes: bool) -> dict[str, range]:
        """Returns the sizes that a plan for `sizes` serves: down to half, if it recomputes."""
        found = {}
        for name in self._tops:
            low = min(sizes[name] // 2 + 1 if recomputes else 0, self._traced[name])
            found[name] = range(sizes[name] if name in self.pinned else low, sizes[name] + 1)
        return found

    def guard(self, sizes: Mapping[str, int], recomputes: bool) -> None:
        """Has Dynamo trace again outside the `ranges`."""
        for name, each in self.ranges(sizes, recomputes).items():
            _torch.guard_range(self._env, name, each[0], each[-1])


def _round_up(size: int) -> int:
    """Returns the next of 2, 3, 4, 6, 8, 12, 16, 24, ..."""
    step = 1 << max((size - 1).bit_length() - 2, 0)
    return -(-size // step) * step
