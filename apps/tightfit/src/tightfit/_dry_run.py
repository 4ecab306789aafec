"""Plans a step on tensors that have shapes but no memory. No kernel is built or run."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from tightfit._api import compile_with
from tightfit._backend import Backend
from tightfit_measure import Workload
from tightfit_regional import compiler

LARGEST_PROBED = 2**28
"""Ops are measured on dummies only in a graph with no tensor above this many bytes."""
_STEPS = 3
"""Several graphs start on their floor plans, and have their shares by the third step."""


class DryBackend(Backend):
    """Plans as the spec's compiler would, then passes only shapes through each graph."""

    def __call__(self, graph: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        examples = (node.meta.get("example_value") for node in graph.graph.nodes)
        sizes = (_bytes(each) for each in examples if isinstance(each, torch.Tensor))
        self.probed &= max(sizes, default=0) <= LARGEST_PROBED
        return super().__call__(graph, inputs)

    def _stage(self, role: Any) -> Callable[..., Any]:
        def pass_shapes(graph: GraphModule, inputs: Sequence[Any]) -> Any:
            run = compiler("eager").compile(graph, inputs, role)
            self._runtime.wrap(run, graph, inputs, role)  # It counts its own memory as it wraps.
            return run

        return pass_shapes


def dry_run(workload: Workload, backend: DryBackend) -> None:
    """Call it under `shapes_only`. The backend's report is then that of a settled step."""
    torch.compiler.reset()
    loss = compile_with(backend, workload.loss_function())
    for _ in range(_STEPS):
        workload.forward(loss)
        if not any(entry.is_stale for entry in backend.ledger.latest.calls):
            return


def _bytes(tensor: torch.Tensor) -> int:
    """A symbolic side counts as its traced value, read without adding a guard."""
    sides = (n if isinstance(n, int) else n.node.hint or 1 for n in tensor.shape)
    return math.prod(sides) * tensor.element_size()
