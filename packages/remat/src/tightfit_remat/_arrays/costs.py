"""Cost models. A step costs the sum of its ops, plus a charge for each fusible value it stores."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from tightfit_graph import Problem

Floats = NDArray[np.float64]

MODELS = ("roofline", "flops", "profile")

_TIE_BREAK = 1e5
"""FLOPs charged per roofline second under `flops`: enough to rank plans of equal FLOPs."""
_STARTING_A_COPY = 5e-5
"""Seconds of the Python calls that start a transfer and wait for it."""


@dataclass(frozen=True)
class _Machine:
    """Rates per second. Only their ratios shape a plan."""

    flops: float
    half_flops: float
    scalar_ops: float
    bytes: float
    launch: float
    network: float
    """Bytes that an all-gather delivers: gloo on one host, or NCCL across a few."""
    latency: float


_CPU = _Machine(
    flops=1.5e11,
    half_flops=3e11,
    scalar_ops=4e10,
    bytes=3e10,
    launch=4e-6,
    network=1.5e9,
    latency=2e-4,
)
_GPU = _Machine(
    flops=6e13,
    half_flops=4e14,
    scalar_ops=2e13,
    bytes=2e12,
    launch=3e-6,
    network=1e11,
    latency=3e-5,
)


@dataclass(frozen=True)
class Costs:
    op: Floats
    store: Floats
    """For each storage: writing and reading it back, if its op's cost leaves that out."""
    load: Floats
    """For each storage: reading it once."""
    transfer: Floats
    """For each storage: the cost of offloading it, even if compute hides both copies."""
    seconds: Floats
    """For each op: its time, under any cost model."""
    of_a_second: float
    """The cost of one second of waiting, in the model's unit."""


def costs(problem: Problem, model: str) -> Costs:
    if model not in MODELS:
        raise ValueError(f"There is no cost model {model!r}. Use one of {', '.join(MODELS)}.")
    machine = _machine(problem)
    untouched = problem.card.blas_workspace if problem.card else 0
    load = np.array([storage.bytes for storage in problem.storages], float) / machine.bytes
    store = np.zeros_like(load)
    seconds = np.zeros(len(problem.ops))
    for index, op in enumerate(problem.ops):
        made = list(op.makes)
        time = int(op.flops) / (machine.half_flops if op.half else machine.flops)
        time += int(op.scalar_ops) / machine.scalar_ops
        if op.fusion == "inline":
            store[made] = 2 * load[made]
        elif op.fusion == "loop":
            time += int(op.traffic) / machine.bytes
        elif model == "profile" and op.seconds is not None:
            time = op.seconds
        else:
            # Workspace is written and read back, but a product hardly touches that of cuBLAS.
            scratch = max(int(op.workspace) - untouched * op.target.endswith(("mm", "mm_")), 0)
            moved = int(op.traffic) + 2 * scratch
            time += machine.launch * int(op.launches) + moved / machine.bytes
        seconds[index] = time
    gathered = np.array([op.gathers for op in problem.ops], float)
    talking = gathered / machine.network + machine.latency * (gathered > 0)
    transfer = 2 * (load + _STARTING_A_COPY)
    if model != "flops":
        return Costs(seconds + talking, store, load, transfer, seconds + talking, 1.0)
    flops = np.array([op.flops for op in problem.ops], float) + talking * machine.flops
    store, load, transfer = (_TIE_BREAK * each for each in (store, load, transfer))
    return Costs(
        flops + _TIE_BREAK * seconds, store, load, transfer, seconds + talking, machine.flops
    )


def _machine(problem: Problem) -> _Machine:
    if (card := problem.card) is None:
        return _CPU if problem.device == "cpu" else _GPU
    return replace(
        _GPU,
        flops=card.flops,
        half_flops=card.half_flops,
        scalar_ops=card.scalar_ops,
        bytes=card.bytes,
    )
