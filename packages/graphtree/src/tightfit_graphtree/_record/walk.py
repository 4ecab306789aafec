"""One step's path through the tree, and the heuristic for where the next step begins.

A wrong guess costs memory or an extra warm-up. It never changes a result.
"""

import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from tightfit_graphtree import _torch
from tightfit_graphtree._graph import Role
from tightfit_graphtree._record.addresses import Hint
from tightfit_graphtree._trace import Trace

_LONGEST = 1024
"""The most calls in a walk, so that one with no sign of a step's end stays bounded."""


@dataclass
class Walk:
    number: int
    parent: int | None = None  # the number of the recording that replayed last
    is_warming: bool = False  # nothing records after a warm-up, whose outputs will move
    is_unbounded: bool = False  # under a limit, nothing records after an uncaptured call
    is_marked_over: bool = False
    traces: list[Trace] = field(default_factory=list)
    hints: list[Hint] = field(default_factory=list)
    _owners: list[Hashable] = field(default_factory=list)
    _roles: set[Role] = field(default_factory=set)
    _anchor: list[weakref.ref[torch.UntypedStorage]] = field(default_factory=list)

    def ends_before(self, role: Role, owner: Hashable) -> bool:
        if self.is_marked_over or len(self._owners) >= _LONGEST:
            return True
        if not self._owners:
            return False
        if _torch.in_backward():  # a forward in here is a checkpoint's recomputation
            return False
        if role == "backward":
            return "forward" not in self._roles and owner in self._owners
        return (
            "backward" in self._roles
            or ("forward" not in self._roles and owner in self._owners)
            or all(storage() is None for storage in self._anchor)
        )

    def passed(self, role: Role, owner: Hashable, addresses: Sequence[int], outputs: Any) -> None:
        """Notes a finished call. The step lasts while the outputs of its first forward do."""
        if not self._owners or (role == "forward" and role not in self._roles):
            given = set(addresses)
            leaves = outputs if type(outputs) in (list, tuple) else _torch.tensors_in(outputs)
            self._anchor = [
                weakref.ref(leaf.untyped_storage())
                for leaf in leaves
                if type(leaf) is torch.Tensor
                and leaf.layout is torch.strided
                and leaf.data_ptr() not in given
            ]
        self._owners.append(owner)
        self._roles.add(role)

    def take_hint(self, owner: Hashable) -> Hint | None:
        for index, hint in enumerate(self.hints):
            if hint.trace.owner is owner:
                return self.hints.pop(index)
        return None
