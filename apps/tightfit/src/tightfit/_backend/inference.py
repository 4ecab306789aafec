"""Plans a graph that has no backward: an evaluation, or a reference or teacher model."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch.fx import GraphModule

from tightfit._backend.stages import Stages
from tightfit._progress import PLANNING
from tightfit_partition import (
    Planned,
    Replanner,
    Request,
    Settings,
    analyse,
    partition,
    plan_as_traced,
)
from tightfit_remat import Aim, BudgetError, Peak
from tightfit_step import Devices, Overhead, Room

_COMPILERS_ERROR = 1.1
"""A compiler mostly holds less than the same ops run one by one, and at worst this much more."""


class Inference:
    """One graph without a backward. It is compiled as it was traced for as long as that fits."""

    def __init__(self, stages: Stages, settings: Settings, is_whole: bool) -> None:
        self._stages, self._is_whole = stages, is_whole
        may_tile = settings.tile and isinstance(settings.policy, Peak)
        policy = settings.policy if may_tile else Peak()
        self._settings = replace(settings, policy=policy, tile=may_tile, offload=False)
        self._replanner: Replanner | None = None
        self._as_traced: Callable[..., Any] | None = None

    def compile(
        self, graph: GraphModule, inputs: Sequence[Any], sizes: Mapping[str, int]
    ) -> tuple[Callable[..., Any], Planned]:
        """Returns a boxed call for these sizes, and its plan. Raises if no plan fits."""
        stages = self._stages
        with stages.progress.waiting(PLANNING):
            request = Request(self._unlimited, self._ceiling, sizes)
            planned = plan_as_traced(graph, self._settings, request)
            may_plan = not stages.stand_ins.build  # A dry run has no values to measure on.
            fits = _COMPILERS_ERROR * planned.plan.peak <= self._ceiling()
            if may_plan and not fits:
                planned = self._planned(graph, sizes)
        if may_plan and not fits:
            return stages.build(planned.forward, inputs, "inference"), planned
        self._as_traced = self._as_traced or stages.build(_copy(graph), inputs, "inference")
        return self._as_traced, planned

    def _planned(self, graph: GraphModule, sizes: Mapping[str, int]) -> Planned:
        if self._replanner is None:
            outputs = len(graph.graph.output_node().args[0])  # type: ignore[arg-type]
            prepared = self._stages.compiler.prepare(_copy(graph))
            self._replanner = Replanner(prepared, lambda g: analyse(g, self._settings, outputs))
        request = Request(self._aim, self._ceiling, sizes, overhead=self._stages.overhead)
        try:
            return self._replanner.plan(sizes, lambda analysis: partition(analysis, request))
        except BudgetError as error:
            raise self._stages.tracker.restated(error) from None

    def _room(self) -> Room:
        return self._stages.tracker.room_without_backward(self._is_whole)

    def _ceiling(self) -> float:
        return math.inf if (room := self._room()).most is None else room.aim

    def _unlimited(self, _: object, devices: Devices, __: Overhead) -> Aim:
        self._stages.tracker.prepare(devices)
        return Aim("min")

    def _aim(self, _: object, devices: Devices, overhead: Overhead) -> Aim:
        self._stages.tracker.prepare(devices)
        most = overhead.allowance((room := self._room()).most or 0)
        return Aim(most, beside=most - overhead.allowance(room.aim))


def _copy(graph: GraphModule) -> GraphModule:
    """Returns a graph that a compiler may change, so that the traced one can be planned again."""
    return GraphModule(graph, copy.deepcopy(graph.graph))
