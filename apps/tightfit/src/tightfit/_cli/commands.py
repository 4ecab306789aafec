"""The ``tightfit`` command: its arguments and exit statuses.

torch takes seconds to import, so nothing here imports it until the spec has been accepted.
`--help` does not import pydantic either.
"""

import functools
import gc
import inspect
import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from tightfit._cli.gpus import GPUS, Gpu, check_bfloat16, check_total, read_gpu
from tightfit._cli.options import (
    Job,
    Node,
    OptionError,
    check_offload,
    read_dtype,
    read_find,
    read_node,
)
from tightfit._cli.page import OutputError, check_page, write_page

if TYPE_CHECKING:
    from tightfit._cli.results import Comparison, Progress, Trial
    from tightfit._spec.model import PipelineSpec
    from tightfit_measure import Workload

BROKEN_PROMISE = 1
BAD_INPUT = 2
INTERRUPTED = 130
_ANY_HOST = 2**44
_YOUNG_OBJECTS = 100_000
"""The collector's threshold in `plan`. Imports and traces make millions of lasting objects."""

app = typer.Typer(
    help="Train inside a memory budget.\n\nExit status: 0 on success; 1 if the step went over "
    "budget, its gradients differ or it cannot fit; 2 for bad input.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Steps = Annotated[int, typer.Option(min=1, help="Training steps to run and measure.")]
GpuName = Annotated[
    str | None,
    typer.Option(
        "--gpu",
        metavar="NAME",
        help=f"Plan for this GPU, which this machine need not have: {', '.join(GPUS)}. "
        "The total defaults to its memory.",
    ),
]
Gpus = Annotated[
    int | None,
    typer.Option(metavar="N", help="Plan one of N such GPUs. Sizes and totals are for each GPU."),
]
Shard = Annotated[
    str | None,
    typer.Option(metavar="fsdp|ddp", help="The engine that joins the GPUs. The default is fsdp."),
]
Find = Annotated[
    str | None,
    typer.Option(metavar="length|batch", help="Find the largest length or batch size that fits."),
]
Offload = Annotated[
    bool,
    typer.Option("--offload", help="Keep on the host what does not fit, weights included."),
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


def _job_command(command: Callable[..., None]) -> Callable[..., None]:
    """Registers a command whose first parameter is a `Job`, with an option for each job field."""
    shared = inspect.signature(Job).parameters
    _, *own = inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def invoke(**given: Any) -> None:
        from tightfit._spec.model import SpecError

        job = Job(**{name: given.pop(name) for name in shared})
        try:
            command(job, **given)
        except (SpecError, OutputError, OptionError) as error:
            _fail(error, BAD_INPUT, job.as_json)
        except KeyboardInterrupt:
            typer.echo("Interrupted.", err=True)
            raise typer.Exit(INTERRUPTED) from None

    vars(invoke)["__signature__"] = inspect.Signature([*shared.values(), *own])
    return app.command()(invoke)


@_job_command
def run(job: Job, steps: Steps = 3) -> None:
    """Train a few steps, and measure the peak, the time and the gradients against eager."""
    spec, training = _pipeline(job), job.training()
    with _working(job) as (loaded, progress):
        from tightfit._cli.trainer import Trainer
        from tightfit._cli.trial import try_out

        trial, _ = try_out(loaded, spec, Trainer(loaded, training), steps, progress)
    _finish(trial, job.as_json)


@_job_command
def plan(
    job: Job,
    html: Page = None,
    gpu: GpuName = None,
    gpus: Gpus = None,
    shard: Shard = None,
    find: Find = None,
    offload: Offload = False,
) -> None:
    """Say whether a step will fit and at what cost, without allocating or running the model."""
    card = None if gpu is None else read_gpu(gpu, job.device)
    node, spec = read_node(gpus, shard, job, card is not None), _pipeline(job, card)
    if offload:
        spec = _with_offload(spec, card, node, find)
    if find is not None:
        find = read_find(find, job, spec.remat.total is not None, spec.remat.policy)
    # A job is never refused for the update of an optimizer that is only assumed.
    training = job.training(needs_optimizer=bool(card or find or offload))
    if html:
        check_page(html)
    with _collecting_seldom(), _working(job, card, node, allocate=False) as (loaded, progress):
        from tightfit._cli.plan import Forecaster

        forecaster = Forecaster(loaded, spec, training, card, node, progress)
        found = forecaster.find(find) if find else forecaster.forecast()
    from tightfit._cli.output import forecast_page, print_forecast

    if html:
        write_page(html, forecast_page(found))
    print_forecast(found, job.as_json)
    _judge(found.broken)


@_job_command
def compare(job: Job, dials: Dials = None, steps: Steps = 3) -> None:
    """Measure tightfit against eager, stock torch.compile and block checkpointing."""
    spec, training = _pipeline(job), job.training()
    with _working(job) as (loaded, progress):
        from tightfit._cli.compare import compare_with_peers
        from tightfit._cli.trainer import Trainer

        trainer = Trainer(loaded, training)
        comparison = compare_with_peers(loaded, spec, trainer, steps, dials or [], progress)
    _finish(comparison, job.as_json)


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


def _pipeline(job: Job, gpu: Gpu | None = None) -> "PipelineSpec":
    """Returns the job's spec. If that sets no limit, it gets the GPU's memory or else 50%."""
    from tightfit._spec.model import load_spec

    spec = load_spec(job.spec, budget=job.budget, total=job.total)
    is_open = spec.remat.policy == "peak" and not {"budget", "total"} & spec.remat.model_fields_set
    if gpu and spec.remat.total:
        check_total(gpu, int(spec.remat.total.value), spec.remat.total)
    elif gpu and (is_open or str(spec.remat.budget) == "auto"):
        return load_spec(spec, total=max(gpu.total - spec.remat.reserve, 2**20))
    elif is_open:
        return load_spec(spec, budget="50%")
    return spec


def _with_offload(
    spec: "PipelineSpec", gpu: Gpu | None, node: Node, find: str | None
) -> "PipelineSpec":
    """Returns the spec with offload. Another machine's host is taken to have room for anything."""
    from tightfit._spec.model import load_spec, with_remat

    check_offload(spec.remat.total is not None, node, find)
    spec = load_spec(spec, offload="auto")
    return with_remat(spec, host_budget=_ANY_HOST) if gpu and not spec.remat.host_budget else spec


@contextmanager
def _collecting_seldom() -> Iterator[None]:
    thresholds = gc.get_threshold()
    gc.set_threshold(_YOUNG_OBJECTS)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@contextmanager
def _working(
    job: Job, gpu: Gpu | None = None, node: Node | None = None, allocate: bool = True
) -> Iterator[tuple["Workload", "Progress"]]:
    """Loads the workload, shows progress, and sends the workload's own prints to standard error."""
    from tightfit._cli.output import showing_progress

    dtype, adapters = read_dtype(job.dtype), job.adapters()
    with redirect_stdout(sys.stderr), showing_progress() as progress:
        progress(f"Loading {job.workload}")
        import torch

        from tightfit import BudgetError, SpecError
        from tightfit._cli.node import as_first_rank
        from tightfit_chain import HostError
        from tightfit_measure import Lora, WorkloadError, load_workload, shapes_only
        from tightfit_regional import SettingsError

        device = job.device or ("cuda" if not gpu and torch.cuda.is_available() else "cpu")
        try:
            with (
                as_first_rank(node or Node()) as under_engine,
                nullcontext() if allocate else shapes_only(gpu.attention if gpu else None),
            ):
                loaded = load_workload(
                    job.workload,
                    device,
                    batch_size=job.batch_size,
                    length=job.length,
                    lora=Lora(*adapters) if adapters else None,
                    dtype=getattr(torch, dtype) if dtype else None,
                )
                if gpu and any(x.dtype == torch.bfloat16 for x in loaded.model.parameters()):
                    check_bfloat16(gpu)
                yield under_engine(replace(loaded, micro_batches=job.accumulate)), progress
            return
        except (BudgetError, HostError, WorkloadError) as error:
            failure = error
        except (SettingsError, RuntimeError) as error:
            cause = getattr(error, "inner_exception", error)  # Dynamo wraps a backend's errors.
            if isinstance(cause, SettingsError):
                raise SpecError(f"compile: {cause}") from None
            raise
    if isinstance(failure, BudgetError):
        _fail(failure, BROKEN_PROMISE, job.as_json, floor=failure.floor)
    _fail(failure, BROKEN_PROMISE if isinstance(failure, HostError) else BAD_INPUT, job.as_json)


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
