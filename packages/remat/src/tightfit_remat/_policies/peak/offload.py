"""Finds the cheapest plan that parks (offloads) values, for each of a series of falling ceilings.

Idea: the schedule to start from decides how much is recomputed and how much is parked. The seeds,
which save less and less, and a sample of the frontier are ranked by a lower bound on their cost
under the ceiling. Transfers are then planned for the first few.

Guarantee: the search depends on no budget, and the plans that park nothing are left as they are.

Limits: the schedules were searched as if nothing could be parked.
"""

import math
from collections.abc import Sequence

import numpy as np

from tightfit_remat._arrays.lifetimes import Lifetimes
from tightfit_remat._arrays.parking import Gaps
from tightfit_remat._arrays.tables import Tables
from tightfit_remat._policies.peak.search import Peak, Point, limits_of
from tightfit_remat._policies.peak.seeds import seeds_of

_SAMPLED = 24
"""Plans of the frontier to start from. Neighbours differ little once their idle values are gone."""
_RUNG = 0.96
"""Each ceiling is this share of the last."""
_TRIES = 3
"""Schedules to plan transfers for at each ceiling, at an effort of 1. The bound ranks them well."""


def search_parking(
    tables: Tables, policy: Peak, frontier: Sequence[Point], is_holding: bool
) -> list[Point]:
    """Returns plans that park values. `frontier` has those that do not, if they are known."""
    seeds = seeds_of(tables)
    most = limits_of(seeds[0], policy).flops
    picks = np.unique(np.linspace(0, len(frontier) - 1, min(len(frontier), _SAMPLED), dtype=int))
    starts = [seed for seed in seeds if seed.flops <= most]
    starts += [frontier[pick].lifetimes() for pick in picks.tolist()]
    found = _ladder(starts, 0, policy, frontier)
    top, low = seeds[0].peak, min((point.peak for point in found), default=0)
    for ballast in sorted({low, (low + top) // 2, top}) if is_holding else ():
        found += _ladder(starts, ballast, policy, ())
    return found


def _ladder(
    starts: list[Lifetimes], ballast: int, policy: Peak, rivals: Sequence[Point]
) -> list[Point]:
    gaps = [Gaps(start, ballast) for start in starts]
    floor, ceiling, found = min(each.floor for each in gaps), gaps[0].peak, []
    while ceiling > floor:
        ceiling = max(int(_RUNG * ceiling), floor)
        least = min((point.cost for point in rivals if point.peak <= ceiling), default=math.inf)
        over = (each for each in gaps if each.peak > ceiling)
        bounds = sorted(((each.least_cost(ceiling), each) for each in over), key=lambda x: x[0])
        tries, best = math.ceil(_TRIES * policy.effort), None
        for bound, each in bounds:
            if bound >= least or not tries:
                break
            parked = each.park(ceiling)
            tries -= parked is not None
            if parked and parked.cost < least:
                least, best = parked.cost, Point.of(each.lifetimes, parked)
        found += [best] if best else []
    return found
