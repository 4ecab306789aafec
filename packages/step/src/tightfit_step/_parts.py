"""A step of several graphs as `remat.share` takes it: each stretch between them has one plan."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import tightfit_remat as remat
from tightfit_step._graph import PlannedGraph
from tightfit_step._uncompiled import Stretch

Options = Sequence[Sequence[remat.Option]]
_UNLIMITED = 2**62
"""Larger than any memory, with room to add to it in 64 bits."""


class Parts:
    def __init__(self, calls: Sequence[PlannedGraph], stretches: Sequence[Stretch]) -> None:
        if len(calls) > 1:  # With one graph, inputs that need no gradient are the batch.
            stretches = [replace(s, held=s.held + s.constants) for s in stretches]
        by_key = {graph.key: graph for graph in calls}
        self.graphs, self.keys = list(by_key.values()), list(by_key)
        self.uncompiled = sum(each.held for each in stretches)
        self._order: list[remat.Call] = []
        self._fixed: list[Stretch] = []
        for call, stretch in zip([*calls, None], stretches, strict=True):
            if stretch.held or stretch.scratch:
                self._order.append(remat.Call(len(by_key) + len(self._fixed), stretch.gradients))
                self._fixed.append(stretch)
            if call:
                left = call.gradients + call.lingering
                self._order.append(remat.Call(self.keys.index(call.key), left))

    def peak(self, options: Sequence[remat.Option]) -> int:
        return int(self._share([[each] for each in options], _UNLIMITED).peak)

    def share(self, options: Options, budget: int) -> Any:
        """With room for the uncompiled code to grow, and for what runs before the backward.

        If there is none, each graph stays on its first option, as long as those fit.
        """
        if any(each.growth > 1 or each.gap for each in self._fixed):
            with suppress(remat.BudgetError):
                return self._share(options, budget, is_wary=True)
            with suppress(remat.BudgetError):
                return self._share([each[:1] for each in options], budget)
        return self._share(options, budget)

    def _share(self, options: Options, budget: int, is_wary: bool = False) -> Any:
        fixed = []
        for each in self._fixed:
            growth = each.growth if is_wary else 1
            held, scratch = int(growth * each.held), max(each.scratch, each.gap * is_wary)
            fixed.append([remat.Option(held + int(growth * scratch), held, 0.0)])
        return remat.share([*options, *fixed], self._order, budget)
