"""0/1 and multiple-choice knapsack solvers that never exceed the capacity."""

from ._groups import solve_groups
from ._solve import Solution, solve

__all__ = ["Solution", "solve", "solve_groups"]
