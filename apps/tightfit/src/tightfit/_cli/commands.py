"""The ``tightfit`` command: its arguments and exit statuses.

torch takes seconds to import, so nothing here imports it until the spec has been accepted.
Nor does `--help` wait for pydantic.
"""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from tightfit._cli.gpus import GPUS, Gpu, check_total, read_gpu
from tightfit._cli.options import (
    DTYPES,
    OPTIMIZERS,
    Model,
    OptionError,
    Training,
    read_dtype,
    read_find,
    read_training,
)
from tightfit._cli.page import OutputError, check_page, check_page_extra, write_page

if TYPE_CHECKING:
    from tightfit._cli.results import Comparison, Progress, Trial
    from tightfit._spec.model import PipelineSpec
    from tightfit_measure import Workload

BROKEN_PROMISE = 1
BAD_INPUT = 2
INTERRUPTED = 130

app = typer.Typer(
    help="Train inside a memory budget.\n\nExit status: 0 fine, 1 a broken promise (over budget, "
    "gradients differ, budget below the floor), 2 bad input.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

WorkloadName = Annotated[
    str,
    typer.Argument(
        metavar="WORKLOAD",
        help="transformer or unet; with the transformers library, llama, gpt2, bert, vit, resnet, "
        "wide_vocab, t5 or hf:NAME_OR_FOLDER; or file.py:function returning (model, batch).",
    ),
]
SpecFile = Annotated[
    Path | None, typer.Option("--spec", metavar="FILE", help="A YAML or JSON pipeline spec.")
]
BudgetText = Annotated[
    str | None,
    typer.Option(
        "--budget",
        metavar="BUDGET",
        help="For the step alone: 6GiB, 50%, min or auto. Overrides the spec. With no limit, 50%.",
    ),
]
TotalText = Annotated[
    str | None,
    typer.Option(
        "--total",
        metavar="SIZE",
        help="Instead of a budget: all that the job may hold, with weights and optimizer state.",
    ),
]
Steps = Annotated[int, typer.Option(min=1, help="Training steps to run and measure.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. CUDA when present.")]
BatchSize = Annotated[int | None, typer.Option(min=1, help="Rows in an hf: workload's batch.")]
Length = Annotated[int | None, typer.Option(min=1, help="Tokens in each row of an hf: workload.")]
Lora = Annotated[
    int | None,
    typer.Option(
        min=1, metavar="RANK", help="Train only LoRA adapters, on an hf: workload's linear layers."
    ),
]
Dtype = Annotated[
    str | None, typer.Option(metavar="NAME", help=f"Of the weights: {', '.join(DTYPES)}.")
]
Optimizer = Annotated[str | None, typer.Option(metavar="NAME", help=f"{', '.join(OPTIMIZERS)}.")]
Accumulate = Annotated[
    int, typer.Option(min=1, metavar="N", help="Micro-batches whose gradients one update takes.")
]
InBackward = Annotated[
    bool,
    typer.Option("--step-in-backward", help="Update each weight as soon as it has its gradient."),
]
GpuName = Annotated[
    str | None,
    typer.Option(
        "--gpu",
        metavar="NAME",
        help=f"Plan for this card, which need not be here: {', '.join(GPUS)}. "
        "The total is its memory, unless one is given.",
    ),
]
Find = Annotated[
    str | None,
    typer.Option(metavar="length|batch", help="Find the largest that fits the total."),
]
Dials = Annotated[
    list[float] | None,
    typer.Option(
        "--dial",
        min=0,
        max=1,
        help="Also run stock torch.compile at this activation_memory_budget. May be repeated.",
    ),
]
Page = Annotated[
    Path | None,
    typer.Option("--html", metavar="FILE", help="Also write the plan as one web page."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


@app.command()
def run(
    workload: WorkloadName = "transformer",
    spec: SpecFile = None,
    budget: BudgetText = None,
    steps: Steps = 3,
    device: Device = None,
    batch_size: BatchSize = None,
    length: Length = None,
    as_json: AsJson = False,
    total: TotalText = None,
    lora: Lora = None,
    dtype: Dtype = None,
    optimizer: Optimizer = None,
    accumulate: Accumulate = 1,
    step_in_backward: InBackward = False,
) -> None:
    """Train a few steps, and measure the peak, the time and the gradients against eager."""
    with _exit_statuses(as_json):
        pipeline = _pipeline(spec, budget, total)
        model = Model(workload, device, batch_size, length, lora, read_dtype(dtype))
        training = read_training(optimizer, accumulate, step_in_backward)
        with _working(model, training, as_json) as (loaded, progress):
            from tightfit._cli.trainer import Trainer
            from tightfit._cli.trial import try_out

            trial, _ = try_out(loaded, pipeline, Trainer(loaded, training), steps, progress)
    _finish(trial, as_json)


@app.command()
def plan(
    workload: WorkloadName = "transformer",
    spec: SpecFile = None,
    budget: BudgetText = None,
    html: Page = None,
    device: Device = None,
    batch_size: BatchSize = None,
    length: Length = None,
    as_json: AsJson = False,
    total: TotalText = None,
    lora: Lora = None,
    dtype: Dtype = None,
    optimizer: Optimizer = None,
    accumulate: Accumulate = 1,
    step_in_backward: InBackward = False,
    gpu: GpuName = None,
    find: Find = None,
) -> None:
    """Say whether a step will fit and at what cost, without allocating or running the model."""
    with _exit_statuses(as_json):
        model = Model(workload, device, batch_size, length, lora, read_dtype(dtype))
        card = None if gpu is None else read_gpu(gpu, device)
        pipeline = _pipeline(spec, budget, total, card)
        if find is not None:
            find = read_find(find, model, pipeline.remat.total is not None, pipeline.remat.policy)
        if (card or find) and optimizer is None:
            optimizer = "adamw"  # What is only assumed would refuse nothing.
        training = read_training(optimizer, accumulate, step_in_backward)
        if html:
            check_page(html)
            check_page_extra()
        with _working(model, training, as_json, card, allocate=False) as (loaded, progress):
            from tightfit._cli.plan import Forecaster

            forecaster = Forecaster(loaded, pipeline, training, card, progress)
            found = forecaster.find(find) if find else forecaster.forecast()
        from tightfit._cli.output import forecast_page, print_forecast

        if html:
            write_page(html, forecast_page(found))
    print_forecast(found, as_json)
    _judge(found.broken)


@app.command()
def compare(
    workload: WorkloadName = "transformer",
    spec: SpecFile = None,
    budget: BudgetText = None,
    dials: Dials = None,
    steps: Steps = 3,
    device: Device = None,
    batch_size: BatchSize = None,
    length: Length = None,
    as_json: AsJson = False,
    total: TotalText = None,
    lora: Lora = None,
    dtype: Dtype = None,
    optimizer: Optimizer = None,
    accumulate: Accumulate = 1,
    step_in_backward: InBackward = False,
) -> None:
    """Run beside eager, stock torch.compile and block checkpointing."""
    with _exit_statuses(as_json):
        pipeline = _pipeline(spec, budget, total)
        model = Model(workload, device, batch_size, length, lora, read_dtype(dtype))
        training = read_training(optimizer, accumulate, step_in_backward)
        with _working(model, training, as_json) as (loaded, progress):
            from tightfit._cli.compare import compare_with_peers
            from tightfit._cli.trainer import Trainer

            trainer = Trainer(loaded, training)
            comparison = compare_with_peers(loaded, pipeline, trainer, steps, dials or [], progress)
    _finish(comparison, as_json)


@app.command()
def schema(
    _: Annotated[bool, typer.Option("--json", help="The output is JSON either way.")] = False,
) -> None:
    """Print the JSON Schema of the spec, for editors."""
    from tightfit._spec.model import PipelineSpec

    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    typer.echo(json.dumps(dialect | PipelineSpec.model_json_schema(), indent=2))


def main() -> None:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
    app(prog_name="tightfit")


def _pipeline(
    file: Path | None, budget: str | None, total: str | None, gpu: Gpu | None = None
) -> "PipelineSpec":
    from tightfit._spec.model import load_spec

    spec = load_spec(file, budget=budget, total=total)
    is_open = spec.remat.policy == "peak" and not {"budget", "total"} & spec.remat.model_fields_set
    if gpu and spec.remat.total:
        check_total(gpu, int(spec.remat.total.value), spec.remat.total)
    elif gpu and (is_open or str(spec.remat.budget) == "auto"):
        return load_spec(spec, total=max(gpu.total - spec.remat.reserve, 2**20))
    elif is_open:
        return load_spec(spec, budget="50%")
    return spec


@contextmanager
def _exit_statuses(as_json: bool) -> Iterator[None]:
    from tightfit._spec.model import SpecError

    try:
        yield
    except (SpecError, OutputError, OptionError) as error:
        _fail(error, BAD_INPUT, as_json)
    except KeyboardInterrupt:
        typer.echo("Interrupted.", err=True)
        raise typer.Exit(INTERRUPTED) from None


@contextmanager
def _working(
    model: Model,
    training: Training,
    as_json: bool,
    gpu: Gpu | None = None,
    allocate: bool = True,
) -> Iterator[tuple["Workload", "Progress"]]:
    """Shows progress, keeps the workload's own prints out of the result, and loads it."""
    from tightfit._cli.output import showing_progress

    with redirect_stdout(sys.stderr), showing_progress() as progress:
        progress(f"Loading {model.name}")
        import torch

        from tightfit import BudgetError
        from tightfit_measure import WorkloadError, load_workload, shapes_only

        device = model.device or ("cuda" if not gpu and torch.cuda.is_available() else "cpu")
        try:
            with nullcontext() if allocate else shapes_only(gpu.attention if gpu else None):
                loaded = load_workload(
                    model.name,
                    device,
                    batch_size=model.batch_size,
                    length=model.length,
                    lora=model.lora,
                    dtype=getattr(torch, model.dtype) if model.dtype else None,
                )
                yield replace(loaded, micro_batches=training.accumulate), progress
            return
        except (BudgetError, WorkloadError) as error:
            failure = error
    if isinstance(failure, BudgetError):
        _fail(failure, BROKEN_PROMISE, as_json, floor=failure.floor)
    _fail(failure, BAD_INPUT, as_json)


def _fail(error: Exception, status: int, as_json: bool, **facts: object) -> NoReturn:
    kind = type(error).__name__
    typer.echo(f"{kind}: {error}", err=True)
    if as_json:
        described = {"type": kind, "message": str(error), **facts}
        typer.echo(json.dumps({"ok": False, "error": described}, indent=2))
    raise typer.Exit(status)


def _finish(result: "Trial | Comparison", as_json: bool) -> None:
    from tightfit._cli.output import print_result

    print_result(result, as_json)
    _judge(result.broken)


def _judge(broken: list[str]) -> None:
    for promise in broken:
        typer.echo(promise, err=True)
    if broken:
        raise typer.Exit(BROKEN_PROMISE)
