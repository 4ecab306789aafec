"""The figures that tightfit is judged by, computed from measured points.

A point that tightfit refused, crashed on or never reached counts against it.
"""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from . import _results as results
from ._results import Point, Series

HEADLINE = ("llama", "gpt2", "bert", "vit", "resnet")


@dataclass(frozen=True)
class Figure:
    """A measurement for which lower is better."""

    name: str
    value: float | None
    """None if nothing was there to compare; infinite if tightfit has no point where a peer has."""
    goal: float | None
    style: str = ".3f"

    @property
    def missed(self) -> bool:
        return self.value is not None and self.goal is not None and self.value > self.goal


def figures(group: Sequence[Series]) -> list[Figure]:
    """The figures of several workloads together, under one compiler."""
    matches = [
        (series, peer, series.find("tightfit", results.matching(peer)))
        for series in group
        for peer in series.best_peers()
    ]
    beaten = sum(not o or o.peak > p.peak or o.flops > p.flops for _, p, o in matches)
    theirs = sum(_recomputed(series, peer) for series, peer, _ in matches)
    ours = sum(_recomputed(series, point) for series, _, point in matches)

    races = [ratio for series in group for ratio in _races(series)]
    mean = statistics.geometric_mean(races) if races else None
    timed = (series for series in group if (stock := series.find("stock", "1")) and stock.seconds)
    free = [_race(series, results.NO_BUDGET) for series in timed]
    fused = all(series.compiler == "inductor" for series in group)

    floors = [ratio for series in group for ratio in _floor_to_blocks(series)]

    points = [point for series in group for point in series.by("tightfit")]
    errors = [abs(p.plan.predicted_peak / p.peak - 1) for p in points if p.plan and p.peak]
    return [
        Figure("Peer points compared", len(matches), None, "d"),
        Figure("Beaten at", beaten, 0, "d"),
        Figure("Recomputed FLOPs / peers'", ours / theirs if theirs else None, 0.8),
        Figure("Time / rival's, mean", mean, 0.9 if fused else None),
        Figure("Time / rival's, worst", max(races, default=None), 1.05 if fused else None),
        Figure("No budget, time / stock's", max(free, default=None), 1.03 if fused else None),
        Figure("Floor / blocks' peak", max(floors, default=None), 0.9),
        Figure("Over budget", sum(map(over_budget, points)), 0, "d"),
        Figure("Prediction error, worst", max(errors, default=None), 0.05, ".1%"),
    ]


def over_budget(point: Point) -> bool:
    return point.budget is not None and point.peak > point.budget


def broken(series: Series) -> bool:
    """True if tightfit crashed, went over a budget or had nothing to run. Refusing is allowed."""
    crashed = any(f.method == "tightfit" and f.floor is None for f in series.failures)
    return crashed or not series.points or any(map(over_budget, series.points))


def _recomputed(series: Series, point: Point | None) -> float:
    return max(point.flops - series.by("uncompiled")[0].flops, 0) if point else math.inf


def _race(series: Series, setting: str) -> float:
    point = series.find("tightfit", setting)
    return point.time_vs_rival if point and point.time_vs_rival else math.inf


def _races(series: Series) -> Iterator[float]:
    for uncompiled in series.by("uncompiled"):
        for divisor in results.DIVISORS:
            if uncompiled.seconds and series.rival_at(uncompiled.peak // divisor):
                yield _race(series, results.fraction(divisor))


def _floor_to_blocks(series: Series) -> Iterator[float]:
    floor = series.find("tightfit", results.FLOOR)
    for blocks in series.by("blocks"):
        yield floor.peak / blocks.peak if floor else math.inf
