"""Plans one joint graph at any sizes. Its tiles are sized anew when those have moved far."""

import copy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from torch.fx import GraphModule

from tightfit_graph import as_if_traced_at
from tightfit_partition import _torch
from tightfit_partition._analysis import Analysis, Sizes
from tightfit_partition._partition import Planned
from tightfit_remat import BudgetError

_FAR = 2
"""Tiles keep their rows, and so their kernels, until a size has changed by this factor."""


class Replanner:
    """Keeps a joint graph and its latest analysis, which `analyse` makes."""

    def __init__(self, joint: GraphModule, analyse: Callable[[GraphModule], Analysis]) -> None:
        self._joint, self._analyse = joint, analyse
        self.latest: Analysis | None = None
        self._sizes: Sizes = {}

    def plan(self, sizes: Sizes, partition: Callable[[Analysis], Planned]) -> Planned:
        """Partitions an analysis that suits `sizes`, the value of each symbol that is an input."""
        own = self._sizes
        if self.latest and own == sizes:
            return self._partition(self.latest, partition)
        if self.latest and all(1 / _FAR <= n / max(own[s], 1) <= _FAR for s, n in sizes.items()):
            with suppress(BudgetError):
                return self._partition(self.latest, partition)
        joint, self.latest, self._sizes = self._joint, None, sizes
        with as_if_traced_at(sizes):  # An analysis changes its graph, so it gets a copy.
            self.latest = self._analyse(
                _torch.module(joint, copy.deepcopy(joint.graph)) if sizes else joint
            )
        return self._partition(self.latest, partition)

    def _partition(self, analysis: Analysis, partition: Callable[[Analysis], Planned]) -> Planned:
        with as_if_traced_at(self._sizes):
            planned = partition(analysis)
        # The time and the libraries' memory that the analysis took count only once.
        self.latest = replace(analysis, seconds=0.0, devices=replace(analysis.devices, started=0))
        return planned
