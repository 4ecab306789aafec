"""Shows progress on standard error, and a result as a table or as JSON on standard output."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict

import rich.progress
from rich import box
from rich.console import Console
from rich.table import Table

from tightfit._cli.options import Training
from tightfit._cli.results import Comparison, Forecast, Found, Gradients, Progress, Row, Trial


@contextmanager
def showing_progress() -> Iterator[Progress]:
    """Shows a spinner and a clock on a terminal, or one line for each stage in a log."""
    console = _console(stderr=True)
    if not console.is_interactive:
        yield lambda stage: console.print(f"{stage}...", soft_wrap=True)
        return
    with rich.progress.Progress(
        rich.progress.SpinnerColumn(),
        rich.progress.TimeElapsedColumn(),
        rich.progress.TextColumn("{task.description}", markup=False),
        console=console,
        transient=True,
        refresh_per_second=2,  # its thread competes with the step being timed
    ) as display:
        task = display.add_task("", total=None)
        yield lambda stage: display.update(task, description=stage, refresh=True)


def print_result(trial: Trial, as_json: bool) -> None:
    if as_json:
        verdict = {"ok": not trial.broken, "broken": trial.broken}
        print(json.dumps(verdict | asdict(trial), indent=2))
        return
    peers = trial.peers if isinstance(trial, Comparison) else ()
    rows = [trial.eager, *peers, trial.tightfit]
    console = _console(stderr=False)
    console.print(_summary(trial), soft_wrap=True)
    console.print(_side_by_side(rows, trial.budget))
    for row in rows:
        if row.note:
            console.print(f"{row.name}: {row.note}.")


def print_forecast(forecast: Forecast, as_json: bool) -> None:
    report = forecast.report
    if as_json:
        totals = {"budget": report.budget, "predicted_peak": report.predicted_peak}
        found = vars(forecast) | totals | {"floor": report.floor, "device_peak": report.device_peak}
        found["report"] = json.loads(report.to_json())
        print(json.dumps({"ok": not forecast.broken, **found}, indent=2, default=asdict))
        return
    lines = [f"{label:<20}{fact}" for label, fact in _assumptions(forecast).items()]
    console = _console(stderr=False)
    console.print(*lines, str(report), sep="\n", soft_wrap=True)
    if forecast.found:  # The answer comes last, so that it does not scroll out of view.
        console.print(f"\n{_answer(forecast.found)}.", soft_wrap=True)
        if forecast.found.costs:
            console.print(_costs(forecast.found))


def forecast_page(forecast: Forecast) -> str:
    facts = _assumptions(forecast)
    title = f"tightfit plan {facts.pop('Workload')}"
    subtitle = " ".join(f"{label}: {fact}." for label, fact in facts.items())
    return forecast.report.to_html(title, subtitle)


def _assumptions(forecast: Forecast) -> dict[str, str]:
    remat = forecast.spec["remat"]
    written = "".join(f", {key} {remat[key]}" for key in ("budget", "total") if remat.get(key))
    facts = {
        "Workload": forecast.workload,
        "Pipeline": f"{remat['policy']}, {forecast.spec['compile']['compiler']}{written}",
        "Op workspace": "measured on dummy tensors"
        if forecast.workspace == "measured"
        else "estimated generously, since the tensors are too large to try",
    }
    if forecast.gpu:
        facts["Op workspace"] = "worked out from shapes"
        facts["Card"] = f"{forecast.gpu}, by its published figures; every peak is simulated"
    if forecast.node.shard:
        facts |= _node_facts(forecast)
    elif forecast.report.chain:
        facts["Planned as"] = (
            "a chain of blocks. The whole graph may go lower, and takes longer to plan: "
            "see it with remat.blocks set to never"
        )
    if forecast.training != Training():
        facts["Training"] = _training(forecast.training)
    if forecast.found:
        facts["Found"] = _answer(forecast.found)
    if forecast.broken and forecast.report.predicted_peak <= (forecast.report.budget or 0):
        facts["Verdict"] = "MAY NOT FIT"
    elif forecast.broken:
        facts["Verdict"] = "DOES NOT FIT; the floor plan is shown instead"
    return facts


def _node_facts(forecast: Forecast) -> dict[str, str]:
    from tightfit_step import NCCL_MARGIN  # It imports torch, and progress starts before that.

    engine = "DDP, with buckets beside the gradients"
    if forecast.node.shard == "fsdp":
        engine = (
            "FSDP2, in accelerate's groups. A 16-bit model computes and reduces in its own type, "
            "and has float32 shards of what is trained"
        )
        if forecast.training.accumulate > 1:
            engine += ". Micro-batches accumulate without sync, which keeps the gradients whole"
    where = "in the total's margin" if forecast.report.footprint.total else "on top of every figure"
    return {
        "Node": f"{forecast.node.gpus} cards; the batch and every figure are for each card",
        "Engine": engine,
        "NCCL": f"{_size(NCCL_MARGIN)} {where}, which is an allowance and not a measurement",
    }


def _training(training: Training) -> str:
    parts = [training.optimizer] if training.optimizer else []
    parts += [f"{training.accumulate} micro-batches"] * (training.accumulate > 1)
    return ", ".join(parts + ["updating in backward"] * training.step_in_backward)


def _answer(found: Found) -> str:
    if found.searched == "length":
        size, what, beside = found.length, "length", f" at a batch size of {found.batch}"
    else:
        size, what = found.batch, "batch size"
        beside = f" at a length of {found.length:,}" if found.length else ""
    if size is None:
        return f"No {what} fits{beside}"
    if found.limit == "model":
        return (
            f"The model's longest length, {size:,}, fits{beside}. "
            "The limit is its max_position_embeddings, not memory"
        )
    return f"The largest {what} found to fit{beside} is {size:,}"


def _costs(found: Found) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in found.searched.capitalize(), "Step", "Whole device", "Recomputed", "Cost":
        table.add_column(heading, justify="right", no_wrap=True)
    for each in found.costs:
        peaks = _size(each.predicted_peak), _size(each.device_peak)
        table.add_row(f"{each.size:,}", *peaks, f"{each.recomputed:.0%}", f"{each.cost:.2f}x")
    return table


def _console(stderr: bool) -> Console:
    """Returns a console with markup off, since the user's names and paths may have brackets."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def _summary(trial: Trial) -> str:
    remat = trial.spec["remat"]
    written = remat.get("budget") or f"what a total of {remat.get('total')} leaves"
    written += "" if remat.get("budget") else f" after {trial.training.optimizer or 'AdamW'}"
    budget = "none" if trial.budget is None else f"{_size(trial.budget)} ({written})"
    losses = ["not finite" if loss is None else f"{loss:#.5g}" for loss in trial.losses]
    if len(losses) > 5:
        losses[2:-2] = ["..."]
    facts = {
        "Workload": f"{trial.workload} on {trial.device}",
        "Pipeline": f"{trial.spec['remat']['policy']}, {trial.spec['compile']['compiler']}",
        **({"Training": _training(trial.training)} if trial.training != Training() else {}),
        "Budget": budget,
        "Predicted peak": _size(trial.predicted_peak),
        "Measured peak": f"{_size(trial.tightfit.peak)}, from the first step on",
        "Loss": ", ".join(losses),
        "Gradients": _gradients(trial.gradients),
    }
    return "".join(f"{label:<16}{fact}\n" for label, fact in facts.items())


def _gradients(gradients: Gradients) -> str:
    if gradients.matches is None:
        return f"not compared: {gradients.note}"
    verdict = "match eager" if gradients.matches else "DIFFER from eager"
    difference = "not finite" if gradients.difference is None else f"{gradients.difference:.1e}"
    note = f" {gradients.note}" if gradients.note else ""
    return f"{verdict}{note}: difference {difference}, tolerance {gradients.tolerance:.1e}"


def _side_by_side(rows: list[Row], budget: int | None) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.add_column("", overflow="fold")
    on_card = any(row.reserved is not None for row in rows)
    for heading in ("Peak", *["Reserved"] * on_card, "Fits", "GFLOP", "Step", "vs eager"):
        table.add_column(heading, justify="right", no_wrap=True)
    for row in rows:
        table.add_row(
            row.name,
            _size(row.peak),
            *[_size(row.reserved)] * on_card,
            "-" if row.peak is None or budget is None else "yes" if row.peak <= budget else "no",
            "-" if row.flops is None else _figures(row.flops / 1e9),
            "-" if row.seconds is None else f"{_figures(row.seconds * 1e3)} ms",
            "-" if row.time_ratio is None else f"{row.time_ratio:.2f}x",
        )
    return table


def _figures(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def _size(size: int | None) -> str:
    from tightfit_report import format_size  # It imports torch, and progress starts before that.

    return "-" if size is None else format_size(size)
