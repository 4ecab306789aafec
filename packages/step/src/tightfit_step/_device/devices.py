"""Where one graph runs: how much is free there, and what the allocator adds to a plan."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace

import torch
from torch.fx import GraphModule, Node

from tightfit_graph import Problem, Schedule
from tightfit_remat import simulate
from tightfit_step._device.allocator import LEAST_MARGIN, Allocator, card_margin, expand_segments
from tightfit_step._device.free_memory import card_size, for_libraries, usable_bytes
from tightfit_step._device.libraries import start_cublas, warn_of_cudnn_benchmark
from tightfit_step._divide.limit import Limit, Margin
from tightfit_step._torch.ddp import is_distributed, uses_nccl

NCCL_MARGIN = 2**30
"""Room for NCCL's own buffers, which lie outside torch's allocator. It has not been measured."""
_EXACT = Allocator(expands=True)


@dataclass(frozen=True)
class Devices:
    """The accelerators that hold a graph's tensors, or else the CPU."""

    each: frozenset[torch.device] = frozenset([torch.device("cpu")])
    allocator: Allocator = _EXACT
    started: int = field(default=0, repr=False)
    """What cuBLAS took for good when it was started for this graph."""
    is_absent: bool = False
    """True if the graph is planned for a card that is not here, on the CPU's tensors."""

    @staticmethod
    def of(joint: GraphModule, *, budgeted: bool, has_arena: bool = False) -> "Devices":
        """Returns a graph's devices. Under a budget it readies CUDA's allocator and libraries."""
        values = (node.meta.get("val") for node in joint.graph.nodes)
        found = {value.device for value in values if isinstance(value, torch.Tensor)}
        ops = " ".join(str(node.target) for node in joint.graph.nodes)
        if budgeted and "convolution" in ops and any(each.type == "cuda" for each in found):
            warn_of_cudnn_benchmark()
        if not budgeted:
            return Devices(_accelerators(found)) if _accelerators(found) else Devices()
        has_bias = any(map(_may_add_bias, joint.graph.nodes))
        devices = Devices.readied(found, bool(re.search(r"mm\b", ops)), has_bias)
        # An arena is one block, whose waste the runtime's overhead covers.
        return replace(devices, allocator=_EXACT) if has_arena else devices

    @staticmethod
    def readied(found: Collection[torch.device], multiplies: bool, has_bias: bool) -> "Devices":
        """Returns these devices, once CUDA's allocator is set and, if it `multiplies`, cuBLAS."""
        accelerators = _accelerators(found)
        if not (cards := [device for device in accelerators if device.type == "cuda"]):
            return Devices(accelerators) if accelerators else Devices()
        allocator = expand_segments(cards[0])
        return Devices(accelerators, allocator, start_cublas(cards, has_bias) if multiplies else 0)

    def usable(self) -> int:
        """Returns the free bytes of the fullest device, less a margin."""
        return min(map(usable_bytes, self.each))

    def limit(
        self, limit: Limit, reserve: int, device: torch.device, is_card: bool, held: int
    ) -> Limit:
        """Returns a limit on the whole device, with the margin and the size that this one has.

        The job has `held` bytes on `device`, which `is_card` if its tensors are real.
        """
        has_nccl = is_distributed() if self.is_absent else device.type == "cuda" and uses_nccl()
        for_nccl = NCCL_MARGIN * has_nccl
        if limit.is_auto:
            free = max(self.usable() - reserve - for_nccl, 0)
            step, factor = min(free, limit.step or free), self.allocator.fragmentation
            # `usable` has allowed for fragmentation, which does not apply to what comes to stay.
            total, margin = held + int(factor * step), Margin(fragmentation=factor)
            return replace(limit, step=step, total=total, margin=margin)
        assert limit.total is not None
        if self.is_absent:
            # The card has the total and no more, so its libraries need room within that.
            libraries = for_libraries(limit.total)
            margin = LEAST_MARGIN._replace(bytes=LEAST_MARGIN.of(-libraries) + libraries + for_nccl)
            return replace(limit, margin=margin)
        if device.type != "cuda":
            return limit
        total = min(limit.total, card_size(device)) if is_card else limit.total
        margin = card_margin(self.allocator, device)
        return replace(limit, total=total, margin=margin._replace(bytes=margin.bytes + for_nccl))

    def in_blocks(self, problem: Problem) -> Problem:
        """Returns the problem with each size as the most that the allocator may hand out for it."""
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
        """Returns what the allocator's larger blocks may add to the schedule's peak."""
        if self.allocator.is_exact:
            return 0
        return simulate(self.in_blocks(problem), schedule).peak - simulate(problem, schedule).peak


def _accelerators(devices: Collection[torch.device]) -> frozenset[torch.device]:
    return frozenset(each for each in devices if each.type not in ("cpu", "meta"))


def _may_add_bias(node: Node) -> bool:
    """True if the node adds a vector, which a compiler may join with a product into one call."""
    operands = (each.meta.get("val") for each in node.all_input_nodes)
    is_addition = str(node.target).startswith("aten.add")
    return is_addition and any(isinstance(x, torch.Tensor) and x.dim() == 1 for x in operands)
