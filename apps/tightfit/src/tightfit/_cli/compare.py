"""Measures a workload under tightfit, and then under each of its peers."""

from collections.abc import Sequence

import torch

import tightfit_measure as measure
from tightfit._cli.results import Comparison, Progress, Row
from tightfit._cli.trainer import Trainer
from tightfit._cli.trial import OUT_OF_MEMORY, Baseline, measure_row, try_out
from tightfit._spec.model import PipelineSpec
from tightfit_measure import Workload, WorkloadError


def compare_with_peers(
    workload: Workload,
    spec: PipelineSpec,
    trainer: Trainer,
    steps: int,
    dials: Sequence[float],
    progress: Progress,
) -> Comparison:
    trial, eager = try_out(workload, spec, trainer, steps, progress)
    # Peers get the same kind of kernels, so that the rows differ only in what they recompute.
    compiler = "inductor" if spec.compile.compiler in ("inductor", "regional") else "eager"
    peers: dict[str, str | float] = {"torch.compile": 1.0}
    peers |= {f"torch.compile, dial {dial:g}": dial for dial in dials if dial != 1}
    peers["block checkpointing"] = "blocks"
    rows = []
    for name, peer in peers.items():
        progress(f"Compiling and measuring {name}")
        rows.append(_peer_row(name, peer, compiler, workload, eager))
    return Comparison(**vars(trial), peers=tuple(rows))


def _peer_row(
    name: str, peer: str | float, compiler: str, workload: Workload, eager: Baseline
) -> Row:
    torch.compiler.reset()  # frames after a graph break would share one recompile limit
    try:
        step = measure.peer_step(workload, peer, compiler)
        return measure_row(name, step, workload, eager)[0]
    except torch.OutOfMemoryError:
        workload.model.zero_grad(set_to_none=True)
        return Row(name, note=OUT_OF_MEMORY)
    except WorkloadError:
        return Row(name, note="no repeated blocks were found")
