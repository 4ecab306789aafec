"""What a warm-up learns about one call: its kernels, its buffers and their lifetimes.

Time is counted in allocations, on one clock for the whole tree, so that the buffers of a forward
and of its backward can be laid out together.
"""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from tightfit_graphtree._torch import Op, Structure
from tightfit_graphtree._view import View


class Uncapturable(Exception):
    """A call cannot be recorded. The message completes "... runs uncaptured because"."""


@dataclass
class Clock:
    now: int = 0
    outputs: weakref.WeakSet[torch.UntypedStorage] = field(default_factory=weakref.WeakSet)
    """The outputs of warm-ups that a recording would have left in the arena."""
    inputs: weakref.WeakSet[torch.UntypedStorage] = field(default_factory=weakref.WeakSet)
    """The storages that a forward's warm-up received from outside the tree."""

    def tick(self) -> int:
        self.now += 1
        return self.now


class Lifetime:
    """The ticks during which a storage exists: from `born`, up to but not including `died`."""

    __slots__ = ("__weakref__", "born", "died", "nbytes", "storage")

    def __init__(self, storage: torch.UntypedStorage, clock: Clock, born: int) -> None:
        self.nbytes = storage.nbytes()
        self.born = born
        self.died: int | None = None
        me = weakref.ref(self)

        def end(_: object) -> None:
            if (lifetime := me()) is not None:
                lifetime.died = clock.now + 1

        self.storage = weakref.ref(storage, end)


@dataclass(frozen=True, slots=True)
class Fresh:
    """A result in a new buffer."""

    buffer: int
    view: View


@dataclass(frozen=True, slots=True)
class Alias:
    """A result in the memory of an argument, counted from that argument's first element."""

    argument: int
    view: View


@dataclass(frozen=True, slots=True)
class Hollow:
    """A result with no elements."""

    view: View
    device: torch.device

    def make(self) -> torch.Tensor:
        view = self.view
        return torch.empty_strided(view.shape, view.stride, dtype=view.dtype, device=self.device)


@dataclass(frozen=True, slots=True)
class Constant:
    value: Any


Result = Fresh | Alias | Hollow | Constant


@dataclass(frozen=True, slots=True)
class Call:
    op: Op | None  # None: an opaque callable, as a whole
    shapes: tuple[torch.Size, ...]
    results: tuple[Result, ...]
    structure: Structure
    writes: bool


@dataclass(frozen=True, slots=True)
class Loose:
    """An input from outside the tree, which a recording may have to copy."""

    position: int
    nbytes: int
    storage: weakref.ref[torch.UntypedStorage]


@dataclass(frozen=True, eq=False)
class Trace:
    owner: Hashable  # the same for every call of one callable with one shape
    device: torch.device
    start: int
    end: int
    calls: tuple[Call, ...]
    buffers: tuple[Lifetime, ...]
    released: dict[int, int]  # inputs that the callable let go of, and when
    loose: tuple[Loose, ...]
    written: frozenset[int]  # inputs that may have been written to
    versioned: frozenset[int]  # those of them that an operator wrote to, which autograd notices
    pinned: frozenset[int]  # inputs addressed through their storage, which a copy would not serve
    beside: int  # most bytes outside the arena: one operator's results, and incoming gradients
    opaque: bool
    objection: str | None

    def input_needed_until(self, position: int) -> int:
        return self.end if position in self.written else self.released.get(position, self.end)
