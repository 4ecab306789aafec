"""The `planning` command: our partition call beside torch's, on the same joint graph.

The model is traced once. Each call then runs in a forked process, so it gets an untouched copy
of the graph and a memory high-water mark of its own. It is that process's first partition call,
as it would be for a user, so whatever it imports counts too.
"""

import copy
import dataclasses
import gc
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import torch
import typer

import tightfit
from tightfit_measure import Workload, load_workload

from ._options import Out
from ._table import MIB, Row, table, write_json
from ._torch import Partition, fresh_dynamo, partitioning_backend, stock_partition

_DEPTHS = [8, 80]
STOCK_RATIO = 0.3
"""An `activation_memory_budget` low enough that torch's partitioner runs its knapsack."""


@dataclass(frozen=True)
class Effort:
    """What one call took."""

    seconds: float
    processor_seconds: float
    extra_bytes: int
    """How far the call raised the process's peak resident memory."""


@dataclass(frozen=True)
class Comparison:
    """The median effort of each partitioner on one joint graph."""

    nodes: int
    ours: Effort
    stock: Effort


class _Measured(BaseException):
    """Carries the result out of the compiler, which would wrap an ordinary exception."""


def effort(call: Callable[[], object]) -> Effort:
    """Run `call` in a forked process, which leaves this one as it was."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    with receiver, sender:
        child = context.Process(target=lambda: sender.send(_effort_here(call)))
        child.start()
        child.join()
        if child.exitcode:
            raise RuntimeError(
                f"The measured call ended with status {child.exitcode}. See its traceback above; "
                "if there is none, it probably ran out of memory."
            )
        found: Effort = receiver.recv()
    return found


def _effort_here(call: Callable[[], object]) -> Effort:
    gc.collect()  # Touches the inherited objects, so that copying their pages is not timed.
    memory, wall, processor = _high_water(), time.perf_counter(), time.process_time()
    call()
    return Effort(
        time.perf_counter() - wall, time.process_time() - processor, _high_water() - memory
    )


def _high_water() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _median(efforts: Sequence[Effort]) -> Effort:
    return Effort(*map(statistics.median_low, zip(*map(dataclasses.astuple, efforts), strict=True)))


def compare(workload: Workload, ours: Partition, repeats: int) -> Comparison:
    """Trace `workload` as one graph and partition it both ways in turn. The step never runs."""
    stock = stock_partition(STOCK_RATIO)

    def both(joint: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        def trial(partition: Partition) -> Effort:
            return effort(lambda: partition(joint, *args, **kwargs))

        mine, theirs = zip(*((trial(ours), trial(stock)) for _ in range(repeats)), strict=True)
        raise _Measured(Comparison(len(joint.graph.nodes), _median(mine), _median(theirs)))

    backend = partitioning_backend(both)
    try:
        with fresh_dynamo():
            workload.backward(
                torch.compile(workload.loss_function(), backend=backend, fullgraph=True)
            )
    except _Measured as measured:
        comparison: Comparison = measured.args[0]
        return comparison
    raise RuntimeError(f"{workload.name} was never partitioned. Run with gradients enabled.")


def llama(layers: int) -> Workload:
    """The `llama` workload at another depth."""
    base = load_workload("llama")
    config: Any = copy.deepcopy(base.model.config)
    config.num_hidden_layers = layers
    return dataclasses.replace(base, model=type(base.model)(config))


def planning(
    layers: Annotated[list[int], typer.Option(min=1, help="Llama depth; repeatable.")] = _DEPTHS,
    budget: Annotated[str, typer.Option(help="tightfit's budget.")] = "30%",
    split_loss: Annotated[bool, typer.Option(help="Let tightfit plan a split head too.")] = True,
    repeats: Annotated[int, typer.Option(min=1, help="Alternating calls of each.")] = 3,
    out: Out = None,
) -> None:
    """Time tightfit's partition call beside torch's at activation_memory_budget=0.3."""
    remat = {"budget": budget, "split_loss": split_loss}
    ours = tightfit.partitioner({"remat": remat, "compile": {"compiler": "eager"}})
    rows, records = [], []
    for depth in layers:
        found = compare(llama(depth), ours, repeats)
        for who, spent in ("tightfit", found.ours), ("torch", found.stock):
            rows.append(_row(depth, found, who, spent))
        records.append({"layers": depth, "budget": budget} | dataclasses.asdict(found))
        write_json(out, records)
    typer.echo(table(rows))


def _row(depth: int, found: Comparison, who: str, spent: Effort) -> Row:
    return {
        "Layers": depth,
        "Joint nodes": found.nodes,
        "Partitioner": who,
        "Seconds": f"{spent.seconds:.2f}",
        "Processor seconds": f"{spent.processor_seconds:.2f}",
        "Time / torch's": f"{spent.seconds / found.stock.seconds:.2f}",
        "Extra MiB": f"{spent.extra_bytes / MIB:.0f}",
    }
