"""Our knapsack solvers beside torch's, on the same seeded instances.

Weights add up to 1 and the capacity is 0.3, as torch's partitioner would pose them. Our tables
are limited to the 3,000 columns that torch's have at that capacity.
"""

import dataclasses
import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated

import typer

from tightfit_knapsack import solve

from ._options import Out, check_names
from ._table import Row, table, write_json
from ._torch import STOCK_RESOLUTION, stock_solver

CAPACITY = 0.3
"""The capacity as a share of the total weight: low enough that the choice of items matters."""
SOLVERS = ["dp", "hirschberg", "greedy", "ilp"]
_ITEMS = [100, 1000, 5000]

Pick = Callable[[list[float], list[float]], Sequence[int]]


@dataclass(frozen=True)
class Instance:
    weights: list[float]
    values: list[float]


@dataclass(frozen=True)
class Score:
    """One solver over several instances."""

    seconds: float
    """Median processor time."""
    overweight: int
    """How many answers exceeded the capacity."""
    worst_load: float
    """The heaviest answer, as a multiple of the capacity."""
    worst_value: float
    """The poorest answer, as a multiple of the linear relaxation's bound."""


def generate(items: int, seed: int) -> Instance:
    """Draws tensor-like sizes. Odd seeds tie value to weight, which is the harder family."""
    rng = random.Random(seed)
    sizes = [rng.lognormvariate(0, 1) for _ in range(items)]
    values = [size + 0.1 if seed % 2 else rng.lognormvariate(0, 1) for size in sizes]
    whole = math.fsum(sizes)
    return Instance([size / whole for size in sizes], values)


def relaxation(instance: Instance) -> float:
    """The best value if items could be split: no packing that fits is worth more."""
    room, value = CAPACITY, 0.0
    pairs = zip(instance.weights, instance.values, strict=True)
    for weight, gain in sorted(pairs, key=lambda pair: pair[0] / pair[1]):
        value += gain * min(room / weight, 1.0)
        room = max(room - weight, 0.0)
    return value


def score(pick: Pick, instances: Sequence[Instance]) -> Score:
    pick([0.2, 0.25, 0.15], [1.0, 1.2, 0.8])  # Keeps lazy imports out of the timing.
    seconds, loads, values = [], [], []
    for instance in instances:
        start = time.process_time()
        chosen = pick(instance.weights, instance.values)
        seconds.append(time.process_time() - start)
        loads.append(math.fsum(instance.weights[i] for i in chosen) / CAPACITY)
        values.append(math.fsum(instance.values[i] for i in chosen) / relaxation(instance))
    overweight = sum(load > 1 for load in loads)
    return Score(statistics.median(seconds), overweight, max(loads), min(values))


def _contenders(name: str) -> dict[str, Pick]:
    tabular = name in ("dp", "hirschberg")
    options = {"resolution": round(CAPACITY * STOCK_RESOLUTION)} if tabular else {}
    picks: dict[str, Pick] = {
        "tightfit": lambda w, v: solve(w, v, CAPACITY, name, **options).chosen
    }
    if stock := stock_solver(name):
        picks["torch"] = lambda w, v: stock(w, v, CAPACITY)[1]
    else:
        typer.echo(f"This torch has no {name} solver, so only ours is measured.", err=True)
    return picks


def solvers(
    items: Annotated[list[int], typer.Option(min=1, help="Repeatable.")] = _ITEMS,
    solver: Annotated[list[str], typer.Option(help="Repeatable.")] = SOLVERS,
    seeds: Annotated[int, typer.Option(min=1, help="Instances of each size.")] = 6,
    out: Out = None,
) -> None:
    """Time the knapsack solvers beside torch's, at the same resolution."""
    check_names(solver, SOLVERS, "solver")
    rows, records = [], []
    for count in items:
        instances = [generate(count, seed) for seed in range(seeds)]
        for name in solver:
            scores = {who: score(pick, instances) for who, pick in _contenders(name).items()}
            for who, found in scores.items():
                label = {"items": count, "solver": name, "from": who}
                records.append(label | dataclasses.asdict(found))
                titled = {key.title(): value for key, value in label.items()}
                rows.append({**titled, **_cells(found, scores["tightfit"], seeds)})
    typer.echo(table(rows))
    write_json(out, records)


def _cells(found: Score, ours: Score, runs: int) -> Row:
    return {
        "Median ms": f"{found.seconds * 1e3:.2f}",
        "Time / ours": f"{found.seconds / ours.seconds:.2f}" if ours.seconds else "-",
        "Over capacity": f"{found.overweight} of {runs}",
        "Worst load": f"{found.worst_load:.4f}",
        "Worst value / bound": f"{found.worst_value:.4f}",
    }
