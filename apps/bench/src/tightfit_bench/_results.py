"""What a frontier run measured, and its JSON file. Imports no torch."""

import dataclasses
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import typer

from ._table import write_json

FORMAT = 1

Method = Literal["uncompiled", "stock", "blocks", "tightfit"]

# tightfit's settings, beside one `matching(peer)` for each peer that nothing dominates.
NO_BUDGET = "no budget"
FLOOR = "min"
DIVISORS = (2, 3)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What tightfit said about a step. Times and costs are summed over its graphs."""

    cost_model: str
    predicted_peak: int
    planning_seconds: float
    cost: float
    lower_bound: float | None
    """None for a chain of blocks, which has no bound."""


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """One way of running a workload."""

    method: Method
    setting: str = ""
    budget: int | None = None

    @property
    def label(self) -> str:
        return f"{self.method} {self.setting}".strip()


@dataclass(frozen=True, kw_only=True)
class Point(Attempt):
    """An attempt that ran, and its measurements."""

    peak: int
    flops: int
    plan: Plan | None = None
    seconds: float | None = None
    time_vs_uncompiled: float | None = None
    rival: str | None = None
    """The label of the peer that this point was timed against, in pairs of their own."""
    time_vs_rival: float | None = None


@dataclass(frozen=True, kw_only=True)
class Failure(Attempt):
    """An attempt that did not run. It has a floor if tightfit refused the budget."""

    message: str
    floor: int | None = None


@dataclass(frozen=True, kw_only=True)
class Series:
    """Every point of one workload under one compiler, from one process."""

    workload: str
    compiler: str
    machine: str
    points: tuple[Point, ...] = ()
    failures: tuple[Failure, ...] = ()

    def plus(self, outcome: Point | Failure) -> "Series":
        if isinstance(outcome, Point):
            return dataclasses.replace(self, points=(*self.points, outcome))
        return dataclasses.replace(self, failures=(*self.failures, outcome))

    def by(self, method: Method) -> list[Point]:
        return [point for point in self.points if point.method == method]

    def find(self, method: Method, setting: str = "") -> Point | None:
        return next((point for point in self.by(method) if point.setting == setting), None)

    def peers(self) -> list[Point]:
        return [point for point in self.points if point.method != "tightfit"]

    def best_peers(self) -> list[Point]:
        """The peers that no other beats or equals in both peak and FLOPs, smallest first."""
        front: list[Point] = []
        for peer in sorted(self.peers(), key=lambda point: (point.peak, point.flops)):
            if not front or peer.flops < front[-1].flops:
                front.append(peer)
        return front

    def rival_at(self, budget: int) -> Point | None:
        """The peer that fits and recomputes least; among equals, the fastest."""
        fitting = [peer for peer in self.peers() if peer.peak <= budget]
        return min(
            fitting, key=lambda peer: (peer.flops, peer.time_vs_uncompiled or 0), default=None
        )


def matching(peer: Point) -> str:
    """The setting that gives tightfit this peer's peak as its budget."""
    return f"at {peer.label}"


def fraction(divisor: int) -> str:
    """The setting that gives tightfit a fraction of the uncompiled peak."""
    return f"1/{divisor}"


def save(path: Path, results: Sequence[Series]) -> None:
    write_json(path, {"format": FORMAT, "series": [dataclasses.asdict(each) for each in results]})


def load(paths: Iterable[Path]) -> list[Series]:
    """Read several runs. A series that was measured twice is taken from the later file."""
    found: dict[tuple[str, str, str], Series] = {}
    for path in paths:
        try:
            results = _parse(path.read_text())
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise typer.BadParameter(
                f"{path} is not a results file ({error!r}). Pass one that `frontier` wrote."
            ) from None
        found |= {(s.workload, s.compiler, s.machine): s for s in results}
    return list(found.values())


def _parse(text: str) -> list[Series]:
    document = json.loads(text)
    if document["format"] != FORMAT:
        raise ValueError(f"format {document['format']}, not {FORMAT}")
    results = []
    for series in document["series"]:
        points = (p | {"plan": p["plan"] and Plan(**p["plan"])} for p in series["points"])
        series["points"] = tuple(Point(**point) for point in points)
        series["failures"] = tuple(Failure(**failure) for failure in series["failures"])
        results.append(Series(**series))
    return results
