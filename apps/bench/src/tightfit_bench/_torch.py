"""Every private torch name that the benchmarks use."""

from collections.abc import Callable

# The peers of the `solvers` command: measured, never relied on.
from torch._functorch._activation_checkpointing import knapsack  # noqa: TID251

StockSolver = Callable[[list[float], list[float], float], tuple[float, list[int], list[int]]]

# torch's table solvers round each weight to the nearest multiple of one part in this many.
STOCK_RESOLUTION = 10_000


def stock_solver(name: str) -> StockSolver | None:
    """torch's counterpart of one of our solvers, or None if this version has none."""
    function = {"hirschberg": "dp_knapsack_sliding_hirschberg"}.get(name, f"{name}_knapsack")
    solver: StockSolver | None = getattr(knapsack, function, None)
    return solver
