"""The runtime stage of one backend, and the part of the budget that it needs for itself.

A graph tree holds its arena all the time, so what a plan frees after each op is paid for at the
peak too. That is estimated before planning and kept back from the planner. The tree is also given
the budget as a limit: if the estimate was too low, the step runs uncaptured and still fits.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule

from tightfit._budget import spell_size
from tightfit._spec import PipelineSpec
from tightfit_graph import Problem
from tightfit_graphtree import Tree, wrap
from tightfit_remat import BudgetError

_PACKING = 110
"""An arena's size, in percent of the peak of what it holds: buffers cannot move to close gaps."""
_CAPTURED_BLAS = 33 * 2**20
"""Where torch keeps the workspaces of cuBLAS and cuBLASLt, a capture gets a pair of its own."""
_PADDING = {"cpu": 64, "cuda": 512}


@dataclass(frozen=True)
class _Overhead:
    workspace: int = 0
    """The most that one op allocates inside itself, where the tree cannot see it."""
    rest: int = 0
    """Copies of the batch and of incoming gradients, results on their way in, and padding."""

    def __or__(self, other: "_Overhead") -> "_Overhead":
        return _Overhead(max(self.workspace, other.workspace), max(self.rest, other.rest))

    @property
    def total(self) -> int:
        return self.workspace + self.rest


class Runtime:
    def __init__(self, spec: PipelineSpec) -> None:
        self._tree = Tree() if spec.runtime.kind == "graph_tree" else None
        self._runs_aten = spec.compile.compiler == "eager"
        self._graphs = 0
        self._compiled = _Overhead()  # of the graphs so far
        self._overhead = _Overhead()  # with the one that is being planned

    @property
    def holds_memory(self) -> bool:
        return self._tree is not None

    @property
    def replays(self) -> int:
        return self._tree.counters.replays if self._tree else 0

    @property
    def spare(self) -> int | None:
        """What the budget has left beside an arena that is held between steps, if there is one."""
        if self._tree is None or self._tree.max_bytes is None:
            return None
        return self._tree.max_bytes + self._compiled.workspace - self._tree.counters.arena_bytes

    def wrap(self, compiled: Any, graph: GraphModule, inputs: Sequence[Any], role: Any) -> Any:
        if self._tree is None:
            return compiled
        self._graphs += 1
        self._compiled = self._overhead
        # Inductor gives a graph with no kernel back as it is.
        has_no_kernel = not any(node.op.startswith("call") for node in graph.graph.nodes)
        is_visible = self._runs_aten or has_no_kernel or hasattr(compiled, "with_allocator")
        name = f"Graph {self._graphs} ({role})"
        return wrap(compiled, tree=self._tree, role=role, name=name, opaque=not is_visible)

    def begin_step(self, budget: int | None, uncompiled: int) -> None:
        """`uncompiled` is what code between the graphs holds, which is no part of the arena."""
        if self._tree is not None:
            self._tree.mark_step()
            if budget is not None:
                self._tree.max_bytes = max(1, budget - uncompiled - self._overhead.workspace)

    def meet(
        self, forms: Sequence[tuple[GraphModule, Problem]], static_inputs: Collection[int]
    ) -> list[int]:
        """Before one of the problems, which have integer sizes, is planned.

        What all of them need is kept back. Gives the rest for each, which its plan must count.
        """
        needs = [_overhead(joint, problem, static_inputs) for joint, problem in forms]
        common = _Overhead(max(n.workspace for n in needs), min(n.rest for n in needs))
        self._overhead = self._compiled | common
        return [max(0, need.rest - self._overhead.rest) for need in needs]

    def allowance(self, budget: int) -> int:
        """The bytes that plans may use, so that the runtime's own memory still fits."""
        if self._tree is None:
            return budget
        return max(1, (budget - self._overhead.total) * 100 // _PACKING)

    def gross(self, planned: int) -> int:
        """The least budget whose allowance is `planned`."""
        if self._tree is None:
            return planned
        return -(-planned * _PACKING // 100) + self._overhead.total

    def restated(self, error: BudgetError) -> BudgetError:
        """The planner's refusal of an allowance, in terms of the whole budget."""
        if self._tree is None:
            return error
        floor = self.gross(error.floor)
        return BudgetError(
            f"With the graph_tree runtime this step needs {spell_size(floor)}, of which "
            f"{floor - error.floor} bytes are the runtime's own. Raise the budget to that, use "
            f'budget="min", or use the direct runtime, which needs {spell_size(error.floor)}.',
            floor,
        )


def _overhead(joint: GraphModule, problem: Problem, static_inputs: Collection[int]) -> _Overhead:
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
    if problem.card and not problem.card.blas_workspace and any(op.flops for op in problem.ops):
        workspace += _CAPTURED_BLAS
    return _Overhead(workspace, copied + on_the_way + padding)
