"""Plans a step on tensors that have shapes but no memory. No kernel is built or run."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.fx import GraphModule

from tightfit._backend.backend import Backend
from tightfit._backend.recipe import Recipe
from tightfit._backend.stages import StandIns
from tightfit._spec.model import PipelineSpec, SpecError
from tightfit_graph import Card
from tightfit_measure import Workload, WorkloadError
from tightfit_partition import Analysis, Planned, Request, partition
from tightfit_regional import compiler
from tightfit_remat import BudgetError
from tightfit_report import Report

LARGEST_PROBED = 2**28
"""Ops are measured on dummies only in a graph with no tensor above this many bytes."""
_STEPS = 3
"""A step of several graphs starts on floor plans, and has its final plans by the third step."""


@dataclass(frozen=True)
class Setup:
    spec: PipelineSpec
    optimizer: torch.optim.Optimizer | None = None
    card: Card | None = None
    """The GPU to plan for, if that is not this machine's device."""


class DryRun:
    """Plans as the spec's compiler would, then passes only shapes through each graph."""

    def __init__(
        self, setup: Setup, partition: Callable[[Analysis, Request], Planned] = partition
    ) -> None:
        self.probed = setup.card is None
        stand_ins = StandIns(compiler("eager").compile, self._may_probe, partition, setup.card)
        self.backend = Backend(setup.spec, stand_ins, progress="none")  # The command has its own.
        self.tracker = self.backend.tracker
        self.tracker.adopt(None, setup.optimizer)

    def settle(self, workload: Workload) -> None:
        """Runs forwards until the plans stay the same. Call it under `shapes_only`."""
        torch.compiler.reset()
        loss = Recipe(self.backend.spec, None, {}).compile(workload.loss_function(), self.backend)
        for _ in range(_STEPS):
            workload.forward(loss)
            if self.tracker.figures().is_settled:
                return

    def report(self, workload: Workload) -> Report:
        """Settles the plans and reports them. Blames the workload if it fails in eager too."""
        try:
            self.settle(workload)
        except (BudgetError, SpecError, WorkloadError):
            raise
        except Exception:
            with workload.blamed():
                workload.forward(workload.loss_function())
            raise
        report = self.backend.report()
        if not report.graphs:
            raise WorkloadError(
                f"Dynamo compiled no part of {workload.name} that needs a gradient, so there is "
                "nothing to plan. TORCH_LOGS=graph_breaks says why."
            )
        return report

    def _may_probe(self, graph: GraphModule) -> bool:
        examples = (node.meta.get("example_value") for node in graph.graph.nodes)
        sizes = (_bytes(each) for each in examples if isinstance(each, torch.Tensor))
        self.probed &= max(sizes, default=0) <= LARGEST_PROBED
        return self.probed


def _bytes(tensor: torch.Tensor) -> int:
    """Returns a tensor's size. A symbolic dimension counts as traced, and adds no guard."""
    sides = (n if isinstance(n, int) else n.node.hint or 1 for n in tensor.shape)
    return math.prod(sides) * tensor.element_size()
