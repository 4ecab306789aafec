"""The `node` command: full fine-tuning under FSDP2, on one card of several.

The process poses as rank 0 of torch's fake process group. Collectives take their buffers and move
no data, so memory and FLOPs are measured, and neither time nor NCCL's own memory is.
"""

import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import torch
import torch.distributed as dist
import typer
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import tightfit
from tightfit_measure import peak, read

from ._options import Compiler, Device, Out
from ._recipes import Step, as_one_document, llama_8b, loss_in_chunks, tile_mlps, warmed
from ._table import Record, Row, cell, publish

_GIB = 2**30
_AT_MIN, _AT_EXPERTS = "tightfit at min", "tightfit at the expert's peak"


@dataclass(frozen=True)
class _Setting:
    length: int
    layers: int
    width: int
    gpus: int
    compiler: str
    device: str


def node(
    length: Annotated[int, typer.Option(min=2, help="Tokens in each card's one row.")] = 8192,
    layers: Annotated[int, typer.Option(min=1)] = 32,
    width: Annotated[int, typer.Option(min=32)] = 4096,
    gpus: Annotated[int, typer.Option(min=2)] = 8,
    compiler: Compiler = Compiler.eager,
    device: Device = "cuda",
    out: Out = None,
) -> None:
    """Train a model of Llama 8B's shape as one rank of FSDP2, beside an expert's recipe."""
    publish(_records(_Setting(length, layers, width, gpus, compiler.value, device)), _row, out)


def _records(setting: _Setting) -> Iterator[Record]:
    yield _apart(setting, "plain")
    yield _apart(setting, "checkpointed")
    yield (expert := _apart(setting, "expert"))
    yield _apart(setting, _AT_MIN, budget="min")
    if "peak" in expert:
        yield _apart(setting, _AT_EXPERTS, total=expert["peak"])


def _row(record: Record) -> Row:
    return {
        "recipe": record["recipe"],
        "peak, GiB": record.get("failure") or cell(record["peak"], ".2f", _GIB),
        "recomputed TFLOP": cell(record.get("recomputed"), unit=1e12),
        "collectives": record.get("collectives", ""),
    }


def _apart(setting: _Setting, recipe: str, **limit: Any) -> Record:
    """Measures in a new process, since a total counts whatever an earlier recipe has left."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measured, setting, recipe, **limit).result()


def _measured(setting: _Setting, recipe: str, **limit: Any) -> Record:
    with ExitStack() as stack:
        dist.init_process_group("fake", rank=0, world_size=setting.gpus)
        stack.callback(dist.destroy_process_group)
        stack.enter_context(as_one_document())
        try:
            return {"recipe": recipe} | _figures(setting, _prepared(setting, recipe, limit))
        except tightfit.BudgetError:
            return {"recipe": recipe, "failure": "refused"}
        except torch.OutOfMemoryError:
            return {"recipe": recipe, "failure": "out of memory"}


def _prepared(setting: _Setting, recipe: str, limit: dict[str, Any]) -> Any:
    """Returns the model in accelerate's groups, with float32 shards that are used in bfloat16."""
    model = llama_8b(setting.layers, setting.width, "meta").float()
    if recipe != "plain":
        model.gradient_checkpointing_enable()
    if limit:
        tightfit.apply(model, {"compile": {"compiler": setting.compiler}}, **limit)
    mesh = init_device_mesh(torch.device(setting.device).type, (setting.gpus,))
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16, torch.bfloat16)
    shard = partial(fully_shard, mesh=mesh, mp_policy=policy)
    for module in (model.model.embed_tokens, *model.model.layers):
        shard(module)
    if recipe == "expert":  # Its head runs once for each chunk, and so stays in the root's group.
        tile_mlps(model, setting.length)
        model.forward = lambda input_ids, **_: {"loss": loss_in_chunks(model, input_ids)}
    else:
        shard([model.model.norm, model.lm_head], reshard_after_forward=False)
    shard(model)
    return model.to_empty(device=setting.device)


def _figures(setting: _Setting, model: Any) -> Record:
    """Returns the job's peak from its first iteration on, and what one later iteration runs."""
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    ids = torch.randint(model.config.vocab_size, (1, setting.length)).to(setting.device)

    def iteration() -> None:
        model(input_ids=ids, labels=ids)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()

    shards = sum(each.to_local().nbytes for each in model.parameters())
    return {
        "peak": shards + peak(lambda: warmed(iteration)(), setting.device),
        "recomputed": read(iteration, setting.device).flops - _needed_flops(model, setting.length),
        "collectives": _collectives(iteration),
    }


def _needed_flops(model: Any, length: int) -> int:
    """Returns the FLOPs of the plain step, which may be too large to run."""
    linears = (each for each in model.modules() if isinstance(each, torch.nn.Linear))
    products = 3 * length * sum(each.weight.numel() for each in linears)
    attention = 7 * length**2 * model.config.hidden_size * model.config.num_hidden_layers
    return int(2 * (products + attention))


def _collectives(iteration: Step) -> int:
    with torch.autograd.profiler.profile() as recording:
        iteration()
    events = recording.kineto_results.events()  # `function_events` takes minutes for a long row.
    return sum(event.name().startswith("c10d::") for event in events)
