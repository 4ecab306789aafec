"""From AOTAutograd's joint graph to a checked plan, and its forward and backward graphs."""

from tightfit_partition._analysis import Analysis, Request, analyse, describe
from tightfit_partition._partition import Planned, check_largest, partition, plan_as_traced, solve
from tightfit_partition._resizing import Replanner
from tightfit_partition._settings import Settings

__all__ = [
    "Analysis",
    "Planned",
    "Replanner",
    "Request",
    "Settings",
    "analyse",
    "check_largest",
    "describe",
    "partition",
    "plan_as_traced",
    "solve",
]
