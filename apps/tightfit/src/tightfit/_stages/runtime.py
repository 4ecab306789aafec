"""The runtime stage of one backend, and the part of the budget that it needs for itself.

A graph tree holds its arena all the time, so what a plan frees after each op is paid for at the
peak too. That is estimated before planning and kept back from the planner. The tree is also given
the budget as a limit: if the estimate was too low, the step runs uncaptured and still fits.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from torch.fx import GraphModule

from tightfit._spec.model import PipelineSpec
from tightfit_graph import Problem
from tightfit_graphtree import Tree, wrap
from tightfit_step import Overhead

_PACKING = 110
"""An arena's size, in percent of the peak of what it holds: buffers cannot move to close gaps."""
_CAPTURED_BLAS = 33 * 2**20
"""Where torch keeps the workspaces of cuBLAS and cuBLASLt, a capture gets a pair of its own."""
_PADDING = {"cpu": 64, "cuda": 512}


class Runtime:
    """Runs compiled graphs directly, or through one graph tree."""

    def __init__(self, spec: PipelineSpec) -> None:
        self._tree = Tree() if spec.runtime.kind == "graph_tree" else None
        self._runs_aten = spec.compile.compiler == "eager"
        self._graphs = 0

    @property
    def holds_memory(self) -> bool:
        return self._tree is not None

    @property
    def replays(self) -> int:
        return self._tree.counters.replays if self._tree else 0

    def arena_bytes(self) -> int:
        return self._tree.counters.arena_bytes if self._tree else 0

    def spare(self, overhead: Overhead) -> int | None:
        """Returns what the budget has left beside an arena that is held between steps."""
        if self._tree is None or self._tree.max_bytes is None:
            return None
        return self._tree.max_bytes + overhead.workspace - self._tree.counters.arena_bytes

    def wrap(self, compiled: Any, graph: GraphModule, role: Any) -> Any:
        if self._tree is None:
            return compiled
        self._graphs += 1
        # Inductor gives a graph with no kernel back as it is.
        has_no_kernel = not any(node.op.startswith("call") for node in graph.graph.nodes)
        is_visible = self._runs_aten or has_no_kernel or hasattr(compiled, "with_allocator")
        name = f"Graph {self._graphs} ({role})"
        return wrap(compiled, tree=self._tree, role=role, name=name, opaque=not is_visible)

    def release(self) -> None:
        if self._tree is not None:
            self._tree.reset()

    def begin_step(self, room: int | None) -> None:
        if self._tree is not None:
            self._tree.mark_step()
            self._tree.max_bytes = room or self._tree.max_bytes

    def overhead(
        self,
        variants: Sequence[tuple[GraphModule, Problem]],
        static_inputs: Collection[int],
        so_far: Overhead,
    ) -> tuple[Overhead, list[Problem]]:
        """Returns the overhead for all the variants, and each as it must be planned beside that.

        The problems have integer sizes. Their workspace moves into the overhead.
        """
        needs = [_overhead(joint, problem, static_inputs) for joint, problem in variants]
        workspace, rest = max(n.workspace for n in needs), min(n.rest for n in needs)
        traced = variants[0][1]  # In the others, tile loops may hide every product.
        if traced.card and not traced.card.blas_workspace and any(op.flops for op in traced.ops):
            workspace += _CAPTURED_BLAS
        common = so_far | Overhead(workspace, rest, _PACKING)
        return common, [
            replace(
                problem,
                ops=tuple(replace(op, workspace=0) for op in problem.ops),
                handovers=tuple(replace(each, workspace=0) for each in problem.handovers),
                constants=problem.constants + max(0, need.rest - common.rest),
            )
            for (_, problem), need in zip(variants, needs, strict=True)
        ]


def _overhead(joint: GraphModule, problem: Problem, static_inputs: Collection[int]) -> Overhead:
    nodes = {node.name: node for node in joint.graph.nodes}
    placeholders = joint.graph.find_nodes(op="placeholder")
    static = {node.name for index, node in enumerate(placeholders) if index in static_inputs}
    sizes = [int(storage.bytes) for storage in problem.storages]
    copied = sum(
        size
        for storage, size in zip(problem.storages, sizes, strict=True)
        if storage.role != "value" and storage.name not in static
    )
    on_the_way = max(
        (
            sum(sizes[made] for made in op.makes)
            for op in problem.ops
            if not (op.fusion or op.overwrites) and Tree.copies_results(nodes[op.name].target)
        ),
        default=0,
    )
    unit = _PADDING.get(problem.device, 1)
    padding = sum(-size % unit for size in sizes)
    workspace = max((int(op.workspace) for op in problem.ops), default=0)
    workspace = max([workspace, *(each.workspace for each in problem.handovers)])
    return Overhead(workspace, copied + on_the_way + padding)
