"""The `finetune` command: LoRA on a model of Llama 3.1 8B's shape, with random weights."""

import time
from typing import Annotated

import torch
import typer

import tightfit
from tightfit_measure import peak

from ._options import Compiler, Device, Out
from ._recipes import llama_8b, lora
from ._table import write_json

_STEPS = 3
"""Three steps: the first plans, the second has the optimizer's state, the third is typical."""


def finetune(
    length: Annotated[int, typer.Option(min=2, help="Tokens in the one row.")] = 8192,
    budget: Annotated[str, typer.Option(help="tightfit's budget.")] = "8GiB",
    layers: Annotated[int, typer.Option(min=1)] = 32,
    width: Annotated[int, typer.Option(min=32)] = 4096,
    max_recompute: Annotated[float, typer.Option(min=1)] = 2.0,
    host_budget: Annotated[str | None, typer.Option(help="Allows offload, of this much.")] = None,
    compiler: Compiler = Compiler.eager,
    device: Device = "cuda",
    out: Out = None,
) -> None:
    """Train three steps with AdamW under a budget. Exits with 1 if one goes over it."""
    import peft

    model = llama_8b(layers, width, device)
    with torch.device(device):
        peft.inject_adapter_in_model(lora(), model)
    ids = torch.randint(model.config.vocab_size, (1, length)).to(device)
    optimizer = torch.optim.AdamW(each for each in model.parameters() if each.requires_grad)
    steps: list[dict[str, float]] = []
    losses: list[float] = []

    def step() -> None:
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        losses.append(loss.item())

    remat = {"offload": "auto", "host_budget": host_budget} if host_budget else {}
    spec = {
        "remat": {"max_recompute": max_recompute, **remat},
        "compile": {"compiler": compiler.value},
    }
    tightfit.apply(model, spec, budget=budget, outputs=["loss"])
    for _ in range(_STEPS):
        start = time.perf_counter()
        held = peak(step, device)
        steps.append({"peak": held, "seconds": time.perf_counter() - start})
        typer.echo(f"loss {losses[-1]:.4f}, {steps[-1]}", err=True)
        optimizer.step()
        optimizer.zero_grad()
    report = tightfit.report(model)
    facts = ("budget", "predicted_peak", "allocated_bytes", "reserved_bytes")
    write_json(out, {"steps": steps, "losses": losses} | {f: getattr(report, f) for f in facts})
    typer.echo(report)
    raise typer.Exit(int(max(each["peak"] for each in steps) > (report.budget or 0)))
