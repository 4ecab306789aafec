"""Runs one ATen call on dummy tensors, and reads what it allocates."""

import itertools
import statistics
import timeit
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch

from tightfit_graph import _torch
from tightfit_graph._extract.card import allocated_so_far
from tightfit_graph._fx import work as _work

_TIMED_RUNS = 3
"""The fewest timed runs whose median ignores one outlier."""


@dataclass(frozen=True)
class Dummy:
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    is_conjugate: bool
    written_as: int | None = None
    """Its index among the op's mutated operands. All other dummies share one buffer per dtype."""

    @property
    def length(self) -> int:
        last = sum((n - 1) * step for n, step in zip(self.shape, self.stride, strict=True))
        return last + 1 if all(self.shape) else 0

    @property
    def buffer(self) -> tuple[torch.dtype, torch.device, int | None]:
        return self.dtype, self.device, self.written_as


@dataclass(frozen=True)
class Reading:
    workspace: int
    results: tuple[int, ...]
    seconds: float | None


class Trial:
    """One call of an op. `call` is its args and kwargs, with a `Dummy` for each tensor."""

    def __init__(self, op: Any, call: Any) -> None:
        self._op, self._call = op, call
        leaves = _torch.tree_leaves(call)
        self.dummies = [leaf for leaf in leaves if isinstance(leaf, Dummy)]
        self._lengths = {d.buffer: d.length for d in sorted(self.dummies, key=lambda d: d.length)}
        devices = (leaf.device if isinstance(leaf, Dummy) else leaf for leaf in leaves)
        self.cards = {d for d in devices if isinstance(d, torch.device) and d.type == "cuda"}

    @property
    def operand_bytes(self) -> int:
        lengths = self._lengths.items()
        return sum(_work.rounded(n * dtype.itemsize, where) for (dtype, where, _), n in lengths)

    def run(self, timed: bool, profiled: bool) -> Reading | None:
        """Runs the call, or returns None if it fails. A thread can run only one profiler."""
        try:
            with _torch.outside_tracing(), torch.random.fork_rng(devices=self.cards):
                return self._read(timed, profiled)
        except (RuntimeError, IndexError, ValueError):
            return None

    def _read(self, timed: bool, profiled: bool) -> Reading:
        # Zero is a valid index, and one a valid probability, divisor and mask.
        buffers = {
            (dtype, device, written_as): torch.full(
                (length,), dtype not in (torch.int32, torch.int64), dtype=dtype, device=device
            )
            for (dtype, device, written_as), length in self._lengths.items()
        }

        def build(leaf: Any) -> Any:
            if not isinstance(leaf, Dummy):
                return leaf
            tensor = buffers[leaf.buffer].as_strided(leaf.shape, leaf.stride)
            return tensor.conj() if leaf.is_conjugate else tensor

        args, kwargs = _torch.tree_map(build, self._call)

        def run() -> Any:
            result = self._op(*args, **kwargs)
            for card in self.cards:
                torch.cuda.synchronize(card)
            return result

        if self.cards:
            run()  # A library sets itself up in its first call.
        result, peak = _profiled(run) if profiled else _counted(run, self.cards)
        given = {buffer.untyped_storage() for buffer in buffers.values()}
        made = [tensor.untyped_storage() for tensor in _work.tensors(result)]
        sizes = [(0 if each in given else each.nbytes(), each.device) for each in made]
        del result, made
        seconds = timeit.repeat(run, number=1, repeat=_TIMED_RUNS) if timed else []
        return Reading(
            max(peak - sum(_work.rounded(*size) for size in sizes), 0),
            tuple(_work.rounded(*size) for size in sizes),
            statistics.median(seconds) if seconds else None,
        )


def _profiled(run: Callable[[], Any]) -> tuple[Any, int]:
    result, changes = _torch.allocations(run)
    return result, max(itertools.accumulate(changes, initial=0))


def _counted(run: Callable[[], Any], cards: Collection[torch.device]) -> tuple[Any, int]:
    """Returns the result and the total bytes allocated, which for a matmul equals the peak."""
    before = sum(map(allocated_so_far, cards))
    return run(), sum(map(allocated_so_far, cards)) - before
