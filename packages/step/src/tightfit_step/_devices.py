"""Where one graph runs: how much is free there, and what the allocator adds to a plan."""

import re
from dataclasses import dataclass, field, replace

import torch
from torch.fx import GraphModule, Node

from tightfit_graph import Problem, Schedule
from tightfit_remat import simulate
from tightfit_step._allocator import LEAST_MARGIN, Allocator, expand_segments
from tightfit_step._footprint import Margin
from tightfit_step._free_memory import for_libraries, usable_bytes
from tightfit_step._libraries import start_cublas, warn_of_cudnn_benchmark

_EXACT = Allocator(expands=True)


@dataclass(frozen=True)
class Devices:
    """The accelerators that hold a graph's tensors, or else the CPU."""

    each: frozenset[torch.device] = frozenset([torch.device("cpu")])
    allocator: Allocator = _EXACT
    started: int = field(default=0, repr=False)
    """What cuBLAS took for good when it was started for this graph."""
    is_absent: bool = False
    """Whether the graph is planned for a card that is not here, on the CPU's tensors."""

    @staticmethod
    def of(joint: GraphModule, *, budgeted: bool, has_arena: bool = False) -> "Devices":
        """For a budget, this also readies CUDA's allocator and libraries, so call it first."""
        values = (node.meta.get("val") for node in joint.graph.nodes)
        found = {value.device for value in values if isinstance(value, torch.Tensor)}
        accelerators = frozenset(each for each in found if each.type not in ("cpu", "meta"))
        cards = [device for device in accelerators if device.type == "cuda"]
        if not (cards and budgeted):
            return Devices(accelerators) if accelerators else Devices()
        allocator, ops = (
            expand_segments(cards[0]),
            " ".join(str(n.target) for n in joint.graph.nodes),
        )
        if "convolution" in ops:
            warn_of_cudnn_benchmark()
        has_bias = any(map(_may_add_bias, joint.graph.nodes))
        started = start_cublas(cards, has_bias) if re.search(r"mm\b", ops) else 0
        # An arena is one block, whose waste the runtime's overhead covers.
        return Devices(accelerators, _EXACT if has_arena else allocator, started)

    def usable(self) -> int:
        """The free bytes of the fullest, less a margin."""
        return min(map(usable_bytes, self.each))

    def in_blocks(self, problem: Problem) -> Problem:
        """With each size as the most that the allocator may hand out for it."""
        if self.allocator.is_exact:
            return problem
        block = self.allocator.block
        return replace(
            problem,
            storages=tuple(replace(s, bytes=block(int(s.bytes))) for s in problem.storages),
            ops=tuple(replace(op, workspace=block(int(op.workspace))) for op in problem.ops),
            handovers=tuple(replace(h, workspace=block(h.workspace)) for h in problem.handovers),
            epilogue=block(int(problem.epilogue)),
        )

    def waste(self, problem: Problem, schedule: Schedule) -> int:
        """What that adds to the schedule's peak."""
        if self.allocator.is_exact:
            return 0
        return simulate(self.in_blocks(problem), schedule).peak - simulate(problem, schedule).peak


def _may_add_bias(node: Node) -> bool:
    """A compiler may join a product and the addition of a vector into one call."""
    operands = (each.meta.get("val") for each in node.all_input_nodes)
    is_addition = str(node.target).startswith("aten.add")
    return is_addition and any(isinstance(x, torch.Tensor) and x.dim() == 1 for x in operands)


def absent_margin(total: int) -> Margin:
    """For a card that has `total` bytes and no more, so that its libraries need room in those."""
    libraries = for_libraries(total)
    return replace(LEAST_MARGIN, bytes=LEAST_MARGIN.of(-libraries) + libraries)
