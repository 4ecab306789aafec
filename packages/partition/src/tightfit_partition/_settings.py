"""The settings of planning, as plain values."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from torch.fx import GraphModule

import tightfit_regional
from tightfit_graph import Card, Problem, Schedule
from tightfit_remat import Peak
from tightfit_step import Overhead


class Arena(Protocol):
    """A runtime that holds the step's memory all the time, and needs some of the budget itself."""

    def spare(self, overhead: Overhead) -> int | None:
        """Returns what the budget has left beside the arena, if that is known yet."""

    def overhead(
        self,
        variants: Sequence[tuple[GraphModule, Problem]],
        static_inputs: Collection[int],
        so_far: Overhead,
    ) -> tuple[Overhead, list[Problem]]:
        """Returns what the runtime needs for these variants, and each as it must be planned."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How graphs are planned. `tile` and the four after it are the spec's keys of those names."""

    compiler: tightfit_regional.Compiler = field(
        default_factory=lambda: tightfit_regional.compiler("eager")
    )
    policy: Callable[[Problem], Schedule] = field(default_factory=Peak)
    tile: bool = True
    split_loss: bool = True
    run_once: Sequence[str] = ()
    regather: Literal["auto", "always", "never"] = "auto"
    host_budget: int | None = None
    offload: bool = False
    is_timed: bool = False
    """True if ops are priced by timing them."""
    is_budgeted: bool = True
    """False leaves CUDA's allocator and libraries alone."""
    is_total: bool = False
    """True if aims come from a total, which has counted what CUDA's libraries take."""
    may_probe: bool = True
    """True if ops may be run on dummy tensors, to measure their workspace."""
    arena: Arena | None = None
    card: Card | None = None
    """A card that is not here, for which a graph of the CPU's tensors is planned."""
    cache_key: str | None = None
    """Text that changes whenever these settings or their code do. None stores no plan on disk."""
