"""Frontiers that have been searched. None depends on a budget, so each serves all."""

from dataclasses import replace
from typing import Any

from tightfit_remat._arrays.tables import Tables
from tightfit_remat._policies.peak.holding import search_holding
from tightfit_remat._policies.peak.search import Peak, Point, search

Searches = dict[Any, Any]


def searched(tables: Tables, policy: Peak, is_holding: bool, known: Searches | None) -> list[Point]:
    run = search_holding if is_holding else search
    if known is None:
        return run(tables, policy)
    if (points := known.get(key := (tables.problem, policy, is_holding))) is None:
        points = known[key] = run(tables, policy)
    return [replace(point, tables=tables) for point in points]
