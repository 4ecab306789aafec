"""What was planned for a step."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass

from tightfit._planner import Planned

_FORMAT = 1


@dataclass(frozen=True)
class GraphReport:
    """One training graph. Sizes are bytes; `cost` is seconds, or FLOPs under `cost: flops`."""

    predicted_peak: int
    floor: int
    """The lowest simulated peak. A fusing compiler's may differ: `budget="min"` gives that."""
    saved_bytes: int
    flops: int
    recomputed_flops: int
    cost: float
    lower_bound: float
    planning_seconds: float
    sizes: Mapping[str, int]
    """The value of each symbolic size that the figures hold for."""
    unbounded: tuple[str, ...]
    """The sizes that the data decides and nothing bounds."""

    @staticmethod
    def of(planned: Planned) -> "GraphReport":
        plan = planned.plan
        return GraphReport(
            predicted_peak=plan.peak,
            floor=plan.options[-1].peak,
            saved_bytes=plan.saved_bytes,
            flops=plan.flops,
            recomputed_flops=plan.recomputed_flops,
            cost=plan.cost,
            lower_bound=plan.lower_bound,
            planning_seconds=planned.seconds,
            sizes=dict(planned.sizes),
            unbounded=planned.unbounded,
        )


@dataclass(frozen=True)
class Report:
    """The latest training step. Before the first one, `graphs` is empty."""

    budget: int | None
    predicted_peak: int
    graphs: tuple[GraphReport, ...]
    uncompiled_bytes: int
    """What code outside the graphs keeps for backward. It counts, but no plan can lower it."""
    replays: int
    engine_bytes: int = 0
    """What a distributed engine holds during the step, outside every plan."""

    def to_json(self) -> str:
        return json.dumps({"version": _FORMAT, **asdict(self)}, indent=2)
