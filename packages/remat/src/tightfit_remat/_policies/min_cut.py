"""The `min_cut` policy: one set of saved values, chosen to move the fewest bytes.

Recomputing a cheap op is taken to be free, since it fuses into the kernel that reads it. Each
`save_*` field forbids a kind of recomputation for which that tends to be false. The policy looks at
saved bytes, not at the peak.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tightfit_graph import Problem, Schedule
from tightfit_knapsack import solve
from tightfit_remat._arrays.arrange import Arranger
from tightfit_remat._arrays.cut import Cutter
from tightfit_remat._arrays.lifetimes import Lifetimes
from tightfit_remat._arrays.tables import Flags, Tables
from tightfit_remat._gathers.regather import gathering_at_each_use

_LONG_CHAIN = 100
"""Fusible ops in a row, beyond which torch's partitioner also takes the kernel to be too large."""
_REDUCES_BY = 4
"""A result this much smaller than its inputs is cheap to keep. Torch's partitioner has the same."""
_ROUNDS = 8
"""Halvings of the knapsack's capacity: they bring it within 0.4% of the most that fits."""


@dataclass(frozen=True, kw_only=True)
class MinCut:
    saved_ratio: float = 1.0
    """How much to save: 0 is the least that any cut can, and 1 is what the fields below ask for."""
    solver: str | Callable[..., Sequence[int]] = "dp"
    cost: str = "roofline"
    save_heavy_ops: bool = True
    save_materialized: bool = True
    save_far_apart: bool = True
    save_long_chains: bool = True
    save_reductions: bool = True

    def __post_init__(self) -> None:
        if not 0 <= self.saved_ratio <= 1:
            raise ValueError(
                f"saved_ratio is {self.saved_ratio}, but must be between 0 and 1. "
                "For a budget in bytes, use the peak policy."
            )

    def __call__(self, problem: Problem) -> Schedule:
        tables = Tables(problem.at(), self.cost)
        schedule = tables.schedule(_Search(tables, self).run().sequence)
        return gathering_at_each_use(tables.problem, schedule)


class _Search:
    def __init__(self, tables: Tables, policy: MinCut) -> None:
        self._tables, self._policy = tables, policy
        self._cutter, self._arranger = Cutter(tables), Arranger(tables)
        ops = tables.problem.ops
        light = [not (op.flops or op.random or op.once or op.gathers) for op in ops]
        self._light = np.array(light + [False] * 3)
        self._traced_forward = np.arange(len(tables.reads)) < tables.problem.boundary

    def run(self) -> Lifetimes:
        tables, policy = self._tables, self._policy
        heavy = ~self._light & policy.save_heavy_ops
        banned = heavy.copy()
        for wanted, rule in (
            (policy.save_materialized, self._materialized),
            (policy.save_far_apart, self._far_apart),
            (policy.save_long_chains, self._long_chains),
            (policy.save_reductions, self._reductions),
        ):
            if wanted:
                banned[rule()] = True
        fastest = self._cut(banned)
        if policy.saved_ratio == 1:
            return fastest
        smallest = self._cut(np.zeros_like(banned), only_bytes=True)
        least = self._saved(smallest)
        target = least + policy.saved_ratio * (self._saved(fastest) - least)
        if policy.saved_ratio == 0:
            return smallest
        if self._saved(relaxed := self._cut(heavy, only_bytes=True)) <= target:
            return relaxed

        # The heavy ops compete for the room. A cut may save more than the winners' own results,
        # so it is checked, and the room is halved towards what fits.
        items = np.flatnonzero(heavy & ~tables.once & tables.forward).tolist()
        weights = [int(tables.saving_bytes[list(tables.makes[op])].sum()) for op in items]
        best, low, high = smallest, 0.0, float(sum(weights))
        capacity = min(target - least, high)
        for _ in range(_ROUNDS):
            chosen = solve(
                weights, tables.op_cost[items].tolist(), int(capacity), policy.solver
            ).chosen
            kept = np.zeros_like(banned)
            kept[[items[index] for index in chosen]] = True
            lifetimes = self._cut(kept, only_bytes=True)
            if self._saved(lifetimes) <= target:
                best, low = min(best, lifetimes, key=lambda each: each.cost), capacity
            else:
                high = capacity
            capacity = (low + high) / 2
        return best

    def _saved(self, lifetimes: Lifetimes) -> int:
        return int(self._tables.saving_bytes[lifetimes.saved].sum())

    def _cut(self, banned: Flags, only_bytes: bool = False) -> Lifetimes:
        tables = self._tables
        keep = tables.saving_bytes.astype(float)
        if not only_bytes:  # A value that forward would not otherwise write is written and read.
            read, _ = tables.all_reads.gather(np.flatnonzero(~self._light & tables.forward))
            fused = self._light[tables.maker]
            fused[read] = False
            keep *= 1 + fused
        keep[tables.never_saved] = np.inf
        # Among cuts of equal bytes, the one that recomputes least.
        rerun = tables.forward * 1e-3 * keep[np.isfinite(keep)].mean() * tables.op_cost
        rerun /= tables.op_cost.max() or 1
        tagged = np.zeros_like(banned)
        tagged[np.array(tables.maker, int)[tables.never_saved]] = True
        rerun[banned & self._traced_forward & ~tagged | tables.once] = np.inf
        rerun[tables.boundary_mark] = 0
        return self._arranger.arrange(self._cutter.cut(rerun, keep)[0])

    def _forward_readers(self, op: int) -> list[int]:
        tables = self._tables
        readers = (reader for storage in tables.makes[op] for reader in tables.readers[storage])
        return [reader for reader in readers if self._traced_forward[reader]]

    def _materialized(self) -> list[int]:
        """Returns the ops whose results an unfusible backward op reads, and so are stored."""
        tables = self._tables
        read, _ = tables.all_reads.gather(np.flatnonzero(tables.backward & ~self._light))
        return [tables.maker[storage] for storage in read.tolist()]

    def _far_apart(self) -> list[int]:
        """Returns the ops that read a value across an unfusible op, as a residual add does."""
        boundary = self._tables.problem.boundary
        blocked = [boundary] * boundary  # The first unfusible op downstream of each op.
        found = []
        for op in reversed(range(boundary)):
            readers = self._forward_readers(op)
            stops = (blocked[reader] if self._light[reader] else reader for reader in readers)
            blocked[op] = min(stops, default=boundary)
            if self._light[op]:
                found += [reader for reader in readers if reader > blocked[op]]
        return found

    def _long_chains(self) -> list[int]:
        boundary = self._tables.problem.boundary
        depth, found = [0] * boundary, []
        for op in np.flatnonzero(self._light[:boundary]).tolist():
            if depth[op] >= _LONG_CHAIN:
                found.append(op)
                continue
            for reader in self._forward_readers(op):
                depth[reader] = max(depth[reader], depth[op] + 1)
        return found

    def _reductions(self) -> list[int]:
        tables = self._tables
        inputs = set(tables.makes[tables.start])

        def shrinks(op: int) -> bool:
            read = tables.bytes[list(set(tables.reads[op]) - inputs)].sum()
            return bool(_REDUCES_BY * tables.bytes[list(tables.makes[op])].sum() < read)

        return list(filter(shrinks, range(tables.problem.boundary)))
