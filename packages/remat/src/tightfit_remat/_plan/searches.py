"""A cache of searched frontiers. A frontier depends on no budget, so it serves every budget."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from tightfit_remat._arrays.tables import Tables
from tightfit_remat._policies.peak.holding import search_holding
from tightfit_remat._policies.peak.offload import search_parking
from tightfit_remat._policies.peak.search import Peak, Point, search

Searches = dict[Any, Any]


def searched(tables: Tables, policy: Peak, is_holding: bool, known: Searches) -> list[Point]:
    if (key := _key(tables, policy, is_holding)) not in known:
        known[key] = (search_holding if is_holding else search)(tables, policy)
    return [replace(point, tables=tables) for point in known[key]]


def parking(tables: Tables, policy: Peak, is_holding: bool, known: Searches) -> list[Point]:
    """Returns the plans that offload. They also start from the frontier, if that is cached."""
    plain = _key(tables, policy, is_holding)
    if (key := (plain, tables.problem.link, plain in known)) not in known:
        frontier = searched(tables, policy, is_holding, known) if plain in known else []
        known[key] = search_parking(tables, policy, frontier, is_holding)
    return [replace(point, tables=tables) for point in known[key]]


def _key(tables: Tables, policy: Peak, is_holding: bool) -> Hashable:
    return replace(tables.problem, link=None), policy, is_holding
