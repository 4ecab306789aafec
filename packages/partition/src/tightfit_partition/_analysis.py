"""Describes a joint graph as problems that a policy can solve."""

import math
import time
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch.fx import GraphModule

from tightfit_graph import (
    Collectives,
    Link,
    Probe,
    Problem,
    Readings,
    Reckoner,
    handing_over,
    link_to_host,
    offloading,
)
from tightfit_partition._cache import PlanCache
from tightfit_partition._settings import Settings
from tightfit_partition._sized import Sized, body_peak
from tightfit_partition._variants import JointVariants
from tightfit_remat import Aim, regather
from tightfit_step import Devices, Overhead, host_room

Sizes = Mapping[str, int]


@dataclass(frozen=True)
class Analysis:
    """One joint graph, with all that can be reused whenever it is planned again."""

    settings: Settings
    variants: JointVariants
    devices: Devices
    collectives: Collectives
    sharded: Collection[int]
    cache: PlanCache
    seconds: float
    """The time that it took, which counts as the first plan's."""
    searches: dict[Any, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Request:
    """What one plan is wanted for."""

    aiming: Callable[[Hashable, Devices, Overhead], Aim] | None = None
    """Returns the aim, given the graph's key, its devices and the runtime's overhead."""
    ceiling: Callable[[], float] = lambda: math.inf
    """Returns the peak up to which the plan may be made for larger sizes than `sizes`."""
    sizes: Sizes = field(default_factory=dict)
    """The value of each symbolic size, where that differs from the traced one."""
    early_gradients: Mapping[int, tuple[int, bool]] = field(default_factory=dict)
    """The inputs that want their gradients early, as `tightfit_graph.handing_over` takes them."""
    overhead: Overhead = field(default_factory=Overhead)
    """The runtime's overhead for earlier graphs."""
    libraries: int = 0
    """What CUDA's libraries took for good in this step, before the graph was analysed."""


def analyse(
    joint: GraphModule,
    settings: Settings,
    num_fwd_outputs: int,
    static_inputs: Collection[int] = (),
    sharded: Collection[int] = (),
) -> Analysis:
    """Reads a joint graph, which it simplifies in place.

    `sharded` are the positions of the inputs that an engine gathers outside the graph.
    """
    start, has_arena = time.perf_counter(), settings.arena is not None
    devices = Devices.of(joint, budgeted=settings.is_budgeted, has_arena=has_arena)
    devices = replace(devices, is_absent=settings.card is not None)
    variants = JointVariants(joint, settings, num_fwd_outputs, static_inputs)
    cache = PlanCache(joint, settings.cache_key, devices.allocator)
    seconds = time.perf_counter() - start
    return Analysis(settings, variants, devices, Collectives(joint), sharded, cache, seconds)


def sized(analysis: Analysis, request: Request, sizes: Sizes, probe: Probe) -> Sized:
    """Returns the variants at these sizes, with all that the job allows beyond the graph."""

    def constrained(joint: GraphModule, problem: Problem) -> Problem:
        problem = handing_over(joint, problem, request.early_gradients)
        if link := _link(analysis):
            problem = offloading(joint, problem, link)
        return regather(problem, mode=analysis.settings.regather, sharded=analysis.sharded)

    return Sized(analysis.variants, sizes, probe, analysis.devices, constrained)


def probe_for(
    analysis: Analysis, request: Request, sizes: Sizes, aim: Aim, known: Readings | None = None
) -> Probe:
    """Returns what measures ops' workspace. On a card, measuring counts against the budget too."""
    settings, variants, devices = analysis.settings, analysis.variants, analysis.devices
    if settings.card:
        return Reckoner(sizes, settings.card, settings.compiler.fusion)
    is_confined = aim != Aim() and variants.traced.problem.device != "cpu"
    limit = devices.usable() // 2 if settings.may_probe else -1
    spare = settings.arena.spare(request.overhead) if settings.arena and is_confined else None
    probe = Probe(
        sizes,
        limit=limit if spare is None else min(limit, spare),
        timed=settings.is_timed,
        known=known,
        compiled=partial(body_peak, settings.compiler),
    )
    if is_confined:
        taken = devices.started + request.libraries + aim.beside
        allowed = aim.budget - taken if isinstance(aim.budget, int) else 0
        early = request.early_gradients
        problems = (handing_over(each.joint, each.problem.at(sizes), early) for each in variants)
        probe.confine(allowed, aim.fraction or 0, problems)
    return probe


def _link(analysis: Analysis) -> Link | None:
    """Returns the link to the host, if plans may offload."""
    settings, device = analysis.settings, min(analysis.devices.each, key=str)
    if not (settings.offload and settings.is_budgeted):
        return None
    if (limit := settings.host_budget) is None:
        limit = host_room(settings.card is not None or device.type != "cpu")
    return Link(settings.card.link, limit) if settings.card else link_to_host(device, limit)
