"""The knapsack as an integer program, solved by SciPy's HiGHS to a relative gap of 0.01%.

HiGHS accepts a constraint that is broken by less than its tolerance, which at byte-sized weights
is many bytes. So each answer is weighed exactly. An overweight one is trimmed, and compared with
a second solve that leaves a margin.
"""

import itertools
import time
import warnings
from collections.abc import Sequence

import numpy as np

from ._items import Items, pack
from ._numbers import number

# Fractions of the capacity to offer in turn; the margin is ten times HiGHS's tolerance.
_OFFERS = (1.0, 1.0 - 1e-5)
# The largest coefficient of each row, which lifts small ones above HiGHS's absolute tolerances.
_SCALE = 1e4
_OPTIMAL, _OUT_OF_TIME = 0, 1


def ilp(
    weights: Sequence[float],
    values: Sequence[float],
    capacity: float,
    *,
    time_limit: float = 10.0,
) -> list[int]:
    """Branch and bound. After `time_limit` seconds, warn and return the best packing so far."""
    seconds = number(time_limit, "time_limit")
    return pack(weights, values, capacity, lambda core: _search(core, seconds))


def _search(items: Items, seconds: float) -> list[int]:
    # SciPy takes longer to import than the other solvers take to run.
    from scipy.optimize import Bounds, LinearConstraint, milp

    deadline = time.monotonic() + seconds
    # Implied by the capacity, but it spares HiGHS a long proof when values follow weights.
    most = sum(load <= items.capacity for load in itertools.accumulate(sorted(items.weights)))
    count = LinearConstraint(np.ones(len(items.weights)), ub=most)
    packings = []
    for offer in _OFFERS:
        result = milp(
            -items.values / items.values.max() * _SCALE,
            constraints=[LinearConstraint(items.shares() * _SCALE, ub=offer * _SCALE), count],
            integrality=1,
            bounds=Bounds(0, 1),
            options={
                "time_limit": max(deadline - time.monotonic(), 0.0),
                "mip_rel_gap": 1e-4,
                "presolve": False,
            },
        )
        if result.status not in (_OPTIMAL, _OUT_OF_TIME):
            raise RuntimeError(f'HiGHS failed: {result.message} Use solver="dp" instead.')
        chosen = [] if result.x is None else np.flatnonzero(result.x > 0.5).tolist()
        packings.append(items.filled(_trimmed(items, chosen)))
        if result.status == _OUT_OF_TIME:
            warnings.warn(
                f"The ilp solver reached its limit of {seconds} s, so its answer fits but may "
                'not be the best. Raise time_limit, or use solver="dp".',
                RuntimeWarning,
                stacklevel=1,
            )
            break
        if items.load(chosen) <= items.capacity:
            break
    return max(packings, key=items.worth)


def _trimmed(items: Items, chosen: list[int]) -> list[int]:
    """Drop the least valuable items until the rest fit."""
    kept = sorted(chosen, key=lambda i: -items.values[i])
    excess = items.load(kept) - items.capacity
    while excess > 0:
        excess -= items.weights[kept.pop()]
    return kept
