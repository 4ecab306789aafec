"""The `larger` command: training every weight of a model that does not fit, beside FSDP2.

Each recipe has a process of its own. FSDP2's is one rank of one, whose CPU offload keeps weights,
gradients and state on the host, and runs the optimizer there.
"""

import multiprocessing
import os
import statistics
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Annotated, Any
from unittest import mock

import torch
import torch.distributed as dist
import typer
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

import tightfit

from ._options import Compiler, Device, Out
from ._recipes import llama_8b
from ._table import Record, Row, cell, publish
from ._torch import counting_copies

_GIB = 2**30
_PEER = "FSDP2's CPU offload, checkpointed"


@dataclass(frozen=True)
class _Setting:
    layers: int
    width: int
    length: int
    micro_batches: int
    updates: int
    host_budget: str | None
    compiler: str
    device: str


def larger(
    total: Annotated[list[str] | None, typer.Option(help="Another total; repeatable.")] = None,
    layers: Annotated[int, typer.Option(min=4)] = 16,
    width: Annotated[int, typer.Option(min=128)] = 2048,
    length: Annotated[int, typer.Option(min=2)] = 2048,
    micro_batches: Annotated[int, typer.Option(min=1)] = 1,
    updates: Annotated[int, typer.Option(min=0, help="How many are timed.")] = 3,
    host_budget: Annotated[str | None, typer.Option(metavar="SIZE")] = None,
    compiler: Compiler = Compiler.inductor,
    device: Device = "cuda",
    out: Out = None,
) -> None:
    """Train a Llama from the host with AdamW and clipping, beside FSDP2's CPU offload."""
    if torch.device(device).type != "cuda":
        raise typer.BadParameter(f"FSDP2 offloads only from a card, and {device} is none.")
    sizes = layers, width, length, micro_batches, updates
    setting = _Setting(*sizes, host_budget, compiler.value, device)
    publish(_records(setting, total or []), _row, out)


def _records(setting: _Setting, totals: list[str]) -> Iterator[Record]:
    yield (peer := _apart(setting, _PEER, None))
    yield _apart(setting, "tightfit at the peer's peak", peer["reserved"])
    for total in totals:
        yield _apart(setting, f"tightfit at {total}", total)


def _row(record: Record) -> Row:
    return {
        "recipe": record["recipe"],
        "allocated, GiB": record.get("failure") or cell(record["allocated"], ".2f", _GIB),
        "reserved, GiB": cell(record.get("reserved"), ".2f", _GIB),
        "to the card, GiB": cell(record.get("fetched"), ".2f", _GIB),
        "to the host, GiB": cell(record.get("sent"), ".2f", _GIB),
        "seconds": cell(record.get("seconds"), ".2f"),
        "by the model": cell(record.get("modelled"), ".2f"),
    }


def _apart(setting: _Setting, recipe: str, total: object) -> Record:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return {"recipe": recipe} | pool.submit(_measured, setting, total).result()


def _measured(setting: _Setting, total: object) -> Record:
    with ExitStack() as stack:
        # transformers reads whether a row is packed off values, which the null GPU lacks.
        finder = "transformers.masking_utils.find_packed_sequence_indices"
        stack.enter_context(mock.patch(finder, return_value=None))
        if setting.updates:  # The peer's optimizer runs on the CPU, and so does clipping.
            torch.set_num_threads(len(os.sched_getaffinity(0)))
        model = llama_8b(setting.layers, setting.width, "cpu")
        if total is None:
            dist.init_process_group("fake", rank=0, world_size=1)
            stack.callback(dist.destroy_process_group)
            _shard(model)
        else:
            remat = {"host_budget": setting.host_budget} if setting.host_budget else {}
            spec = {"remat": remat, "compile": {"compiler": setting.compiler}}
            tightfit.apply(model, spec, total=total, device=setting.device, offload="auto")
        try:
            figures = _figures(setting, model)
        except tightfit.BudgetError:
            return {"failure": "refused"}
        if total is not None and (offloaded := tightfit.report(model).offloaded):
            figures["modelled"] = offloaded.seconds
        return figures


def _shard(model: Any) -> None:
    model.gradient_checkpointing_enable()
    mesh = init_device_mesh("cuda", (1,))
    for module in (model.model.embed_tokens, *model.model.layers, model.lm_head, model):
        fully_shard(module, mesh=mesh, offload_policy=CPUOffloadPolicy())


def _figures(setting: _Setting, model: Any) -> Record:
    """Returns the peaks from the first update on, and the copies and the time of a later one."""
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    ids = torch.randint(model.config.vocab_size, (1, setting.length)).to(setting.device)

    def update() -> float:
        start = time.perf_counter()
        for _ in range(setting.micro_batches):
            model(input_ids=ids, labels=ids).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize(setting.device)
        return time.perf_counter() - start

    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(setting.device)
    for _ in range(3):  # By the third, the weights are where they will stay.
        update()
    seconds = [update() for _ in range(setting.updates)]
    figures = {
        "allocated": torch.cuda.max_memory_allocated(setting.device),
        "reserved": torch.cuda.max_memory_reserved(setting.device),
        "seconds": statistics.median(seconds) if seconds else None,
    }
    with counting_copies(copied := Counter[str]()):
        update()
    return figures | {"fetched": copied["cuda"], "sent": copied["cpu"]}
