"""Chooses where a backward pauses to hand gradients over.

Idea: the search assumes that each gradient is handed over as soon as possible, but each cut costs a
call and a compilation. So gradients wait for a later cut while that does not raise the peak. Even
gradients that stay allocated are handed over in time, since a hook may free them.

Guarantee: the peak is at most the search's. Cuts lie between kernels, so no fusion is lost.

Limits: it is greedy, and the cost of the cuts is not in the plan's.
"""

import numpy as np

from tightfit_graph import Schedule
from tightfit_remat._arrays.lifetimes import Lifetimes
from tightfit_remat._arrays.tables import Ints


def with_cuts(lifetimes: Lifetimes, profile: Ints) -> Schedule:
    """Returns the schedule with cuts. `profile` is that of `lifetimes`, less offloaded bytes."""
    tables, kernel = lifetimes.tables, lifetimes.kernel
    ready, size, end = kernel[lifetimes.ready], lifetimes.size[lifetimes.handed], int(kernel[-1])
    stayed = np.zeros(end + 2, np.int64)
    np.add.at(stayed, ready + 1, size * ~tables.dropped)
    # One row for what is certain, and one for the case that every gradient is dropped.
    profiles = np.stack([profile, profile - np.cumsum(stayed)[:-1]])
    room = profiles.max(axis=1, keepdims=True) - profiles + lifetimes.taking
    sizes = np.stack([size * tables.dropped, size])

    cuts, before = [], 0
    waiting: list[int] = []
    for now in sorted({*ready.tolist(), end}):
        due = np.flatnonzero(ready == now).tolist()
        workspace = tables.handed_workspace[waiting + due].max(initial=0)
        least = np.minimum(room[:, before + 1 : now + 1].min(axis=1), room[:, now] - workspace)
        if waiting and (sizes[:, waiting].sum(axis=1) > least).any():
            position = int(np.searchsorted(kernel, before + 1)) - 2  # less the two marks before it
            cuts.append((position, tuple(tables.problem.handovers[i].gradient for i in waiting)))
            waiting = []
        waiting, before = waiting + due, now
    whole = tables.schedule(lifetimes.sequence)
    return Schedule(whole.ops, whole.boundary, tuple(cuts))
