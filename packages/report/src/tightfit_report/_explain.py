"""One graph's plan as plain data, in rows that sum to their totals."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from tightfit_graph import Problem
from tightfit_remat import Option, Plan, simulate
from tightfit_report._decisions import Decision, decisions

CORRECTION = "the compiler's correction"


@dataclass(frozen=True, slots=True)
class Live:
    """Values of one kind, module and source line that are held at the peak."""

    what: str
    module: str
    source: str
    count: int
    bytes: int


@dataclass(frozen=True)
class Offload:
    """What a plan parks (offloads) on the host. The times are the cost model's estimates."""

    host_budget: int
    link_speed: float
    """The speed of the link to the host, in bytes a second."""
    sent_bytes: int
    waiting_seconds: float
    """The part of the copies, out and back, that compute does not hide."""
    timeline: tuple[int, ...] = field(repr=False)
    """The bytes on the host, for each entry of the graph's timeline."""

    @property
    def parked_bytes(self) -> int:
        """The most bytes on the host at one time."""
        return max(self.timeline)

    @property
    def copying_seconds(self) -> float:
        return 2 * self.sent_bytes / self.link_speed


@dataclass(frozen=True, kw_only=True)
class GraphReport:
    """One training graph. Sizes are bytes; `cost` is seconds, or FLOPs under `cost: flops`."""

    device: str
    calls: int = 1
    """How many times a step runs this plan."""
    budget: int | None
    """What this graph was planned for: the step's budget, or its share of that."""
    predicted_peak: int
    floor: int
    """The frontier's lowest peak. Fusion may change it: `budget="min"` gives the real floor."""
    saved_bytes: int
    regathered_bytes: int
    returned_bytes: int
    """The non-scalar outputs, and their incoming gradients."""
    flops: int
    recomputed_flops: int
    cost: float
    lower_bound: float
    planning_seconds: float = field(compare=False)
    sizes: Mapping[str, int]
    """The value of each symbolic size that the figures hold for."""
    unbounded: tuple[str, ...]
    """The data-dependent sizes that have no upper bound."""
    frontier: tuple[Option, ...] = field(repr=False)
    """The simulated plans, from the fastest to the smallest."""
    live: tuple[Live, ...] = field(repr=False)
    """The values that are live at the peak. They sum to `predicted_peak`."""
    decisions: tuple[Decision, ...] = field(repr=False)
    """The bytes of the `kept` rows sum to `saved_bytes`, and all FLOPs to `recomputed_flops`."""
    timeline: tuple[int, ...] = field(repr=False)
    """The simulated bytes before the step, during each kernel, and as the gradients are stored."""
    backward_starts: int
    """The index in `timeline` of backward's first kernel."""
    unsplit: tuple[str, ...] = ()
    """Why each tile region that the planner tried was left untiled."""
    offload: Offload | None = None
    """None if nothing is parked."""


def explain(
    problem: Problem,
    plan: Plan,
    *,
    planning_seconds: float = 0.0,
    sizes: Mapping[str, int] | None = None,
    unbounded: Iterable[str] = (),
    unsplit: Iterable[str] = (),
) -> GraphReport:
    """Returns a plan's report. `problem` is the variant that it runs, planned at `sizes`."""
    problem = problem.at(sizes)
    simulation = simulate(problem, plan.schedule)
    live = grouped(Live(h.what, h.module, h.source, 1, h.bytes) for h in simulation.live)
    if plan.peak != simulation.peak:
        live.append(Live(CORRECTION, "", "", 0, plan.peak - simulation.peak))
    rows = decisions(problem, plan.schedule)
    # What tile loops repeat inside themselves is known only in all, so the largest stands for it.
    in_tiles = plan.recomputed_flops - sum(row.flops for row in rows)
    largest = next((row for row in rows if row.action == "split"), None)
    rows = tuple(replace(row, flops=in_tiles) if row is largest else row for row in rows)
    offload = None
    if (link := problem.link) and simulation.parked:
        sent = sum(row.bytes for row in rows if row.action == "parked")
        offload = Offload(link.limit, link.speed, sent, plan.waiting, simulation.parked)
    return GraphReport(
        device=problem.device,
        budget=plan.budget,
        predicted_peak=plan.peak,
        floor=plan.options[-1].peak,
        saved_bytes=plan.saved_bytes,
        regathered_bytes=sum(row.bytes for row in rows if row.action == "gathered again"),
        returned_bytes=simulation.returned_bytes,
        flops=plan.flops,
        recomputed_flops=plan.recomputed_flops,
        cost=plan.cost,
        lower_bound=plan.lower_bound,
        planning_seconds=planning_seconds,
        sizes=dict(sizes or {}),
        unbounded=tuple(unbounded),
        frontier=plan.options,
        live=tuple(live),
        decisions=rows,
        timeline=simulation.timeline,
        backward_starts=simulation.backward_starts,
        unsplit=tuple(unsplit),
        offload=offload,
    )


def grouped(rows: Iterable[Live]) -> list[Live]:
    """Returns one row for each kind, module and source line, largest first."""
    sizes: Counter[tuple[str, str, str]] = Counter()
    counts: Counter[tuple[str, str, str]] = Counter()
    for row in rows:
        sizes[row.what, row.module, row.source] += row.bytes
        counts[row.what, row.module, row.source] += row.count
    return [Live(*key, counts[key], size) for key, size in sizes.most_common()]
