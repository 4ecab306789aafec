"""The figures of one step, from which the text, the JSON and the page are all made."""

from dataclasses import dataclass, field

from tightfit_remat import Footprint, Offloaded
from tightfit_report._chain import LinkReport
from tightfit_report._explain import GraphReport


@dataclass(frozen=True)
class Figures:
    budget: int | None
    predicted_peak: int
    graphs: tuple[GraphReport, ...]
    uncompiled_bytes: int = 0
    """What code outside the graphs keeps for backward. It counts, but no plan can lower it."""
    replays: int = 0
    engine_bytes: int = 0
    """What a distributed engine holds during the step. A total counts it, a budget does not."""
    parameter_bytes: int = 0
    """The bytes of all parameters, which the budget does not cover."""
    trained_bytes: int = 0
    """The parameters that get gradients. Adam's state, also outside the budget, is twice this."""
    floor: int | None = None
    """The lowest budget that works, if the whole step has been planned for it."""
    allocator: str | None = None
    """On CUDA, once a step has run: the kind of segments that torch's allocator uses."""
    allocated_bytes: int | None = None
    """On CUDA: torch's `max_memory_allocated`, which covers the whole process."""
    reserved_bytes: int | None = None
    """On CUDA: torch's `max_memory_reserved`, which is the figure that must fit on the GPU."""
    footprint: Footprint = field(default_factory=Footprint)
    chain: tuple[LinkReport, ...] = ()
    """The step's links in the order of forward. It is empty unless the step ran as a chain."""
    offloaded: Offloaded | None = None
    """What is kept off the device and what an update copies, if weights are."""

    @property
    def extra_compute(self) -> float:
        """The FLOPs that the step recomputes, as a share of those of a plain step."""
        again = sum(graph.calls * graph.recomputed_flops for graph in self.graphs)
        again += sum(link.recomputed_flops for link in self.chain)
        flops = sum(graph.calls * graph.flops for graph in self.graphs)
        return again / max(flops + sum(link.flops for link in self.chain) - again, 1)
