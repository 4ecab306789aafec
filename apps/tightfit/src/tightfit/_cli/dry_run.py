"""Plans a step on tensors that have shapes but no memory. No kernel is built or run."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch.fx import GraphModule

from tightfit._backend.backend import Backend
from tightfit._backend.recipe import Recipe
from tightfit._planning.planner import Planner
from tightfit._spec.model import PipelineSpec
from tightfit_graph import Card
from tightfit_measure import Workload
from tightfit_regional import compiler

LARGEST_PROBED = 2**28
"""Ops are measured on dummies only in a graph with no tensor above this many bytes."""
_STEPS = 3
"""Several graphs start on their floor plans, and have their shares by the third step."""


@dataclass(frozen=True)
class Setup:
    spec: PipelineSpec
    optimizer: torch.optim.Optimizer | None = None
    card: Card | None = None
    """The one to plan for, if it is not here."""


class DryRun:
    """Plans as the spec's compiler would, then passes only shapes through each graph."""

    def __init__(self, setup: Setup, planner: Callable[..., Planner] = Planner) -> None:
        self.probed = setup.card is None
        self.backend = Backend(
            setup.spec,
            build=compiler("eager").compile,
            may_probe=self._may_probe,
            planner=partial(planner, card=setup.card),
        )
        if setup.optimizer:
            self.backend.ledger.job.name_optimizer(setup.optimizer)

    def settle(self, workload: Workload) -> None:
        """Call it under `shapes_only`. The backend's report is then that of a settled step."""
        torch.compiler.reset()
        loss = Recipe(self.backend.spec, None, {}).compile(workload.loss_function(), self.backend)
        for _ in range(_STEPS):
            workload.forward(loss)
            if not any(graph.is_stale for graph in self.backend.ledger.latest.calls):
                return

    def _may_probe(self, graph: GraphModule) -> bool:
        examples = (node.meta.get("example_value") for node in graph.graph.nodes)
        sizes = (_bytes(each) for each in examples if isinstance(each, torch.Tensor))
        self.probed &= max(sizes, default=0) <= LARGEST_PROBED
        return self.probed


def _bytes(tensor: torch.Tensor) -> int:
    """A symbolic side counts as its traced value, read without adding a guard."""
    sides = (n if isinstance(n, int) else n.node.hint or 1 for n in tensor.shape)
    return math.prod(sides) * tensor.element_size()
