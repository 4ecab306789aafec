"""Plans one joint graph at any sizes. Its tiles are sized anew when those have moved far."""

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress

from torch.fx import GraphModule

from tightfit import _torch
from tightfit._planning.planner import Planned, Planner
from tightfit_graph import as_if_traced_at
from tightfit_remat import BudgetError

_FAR = 2
"""Tiles keep their rows, and so their kernels, until a size has changed by this factor."""


class Planners:
    def __init__(self, joint: GraphModule, make: Callable[[GraphModule], Planner]) -> None:
        self._joint, self._make = joint, make
        self._latest: tuple[Mapping[str, int], Planner] | None = None

    @property
    def latest(self) -> Planner | None:
        return self._latest[1] if self._latest else None

    def plan(self, sizes: Mapping[str, int], plan: Callable[[Planner], Planned]) -> Planned:
        """`sizes` has the value of each symbol that is an input."""
        if self._latest:
            own, planner = self._latest
            if own == sizes:
                with as_if_traced_at(own):
                    return plan(planner)
            if all(1 / _FAR <= size / max(own[name], 1) <= _FAR for name, size in sizes.items()):
                with as_if_traced_at(own), suppress(BudgetError):
                    return plan(planner)
        self._latest = None
        with as_if_traced_at(sizes):
            joint = self._joint  # A planner changes its graph.
            planner = self._make(
                _torch.module(joint, copy.deepcopy(joint.graph)) if sizes else joint
            )
            self._latest = sizes, planner
            return plan(planner)
