"""The `startup` command: the wait before a narrow Llama trains, and at each new length.

Waits are CPU seconds of the process and its compilers, with an empty cache, once the C++ compiler
has been found. Later steps are timed in turn, at the first length.
"""

import os
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Annotated, Any
from unittest import mock

import torch
import transformers
import typer
from torch.utils.checkpoint import checkpoint

import tightfit
import tightfit_regional

from ._options import Out, write_json
from ._processes import in_process
from ._table import table

FORMAT = 1
LENGTHS = 128, 120, 200
_ROWS, _VOCABULARY = 8, 256
_FOR_A_LAYER = 3 * 2**19
"""The budget for each layer, which is under half of what eager needs at the first length."""


def _blocks(model: Any, loss: Any) -> Any:
    for layer in model.model.layers:
        layer.forward = partial(checkpoint, torch.compile(layer.forward), use_reentrant=False)
    return loss


def _ours(model: Any, loss: Any, whole: bool = False) -> Any:
    one_function = tightfit_regional.compiler("inductor", keep_peak=True, whole=True)
    spec = {"compile": {"compiler": one_function}} if whole else None
    return tightfit.compile(loss, spec, budget=len(model.model.layers) * _FOR_A_LAYER)


CONTENDERS: dict[str, Callable[[Any, Any], Any]] = {
    "tightfit": _ours,
    "whole": partial(_ours, whole=True),
    "stock": lambda _, loss: torch.compile(loss),
    "blocks": _blocks,
    "tracing": lambda _, loss: torch.compile(loss, backend="aot_eager"),
}


def stepper(name: str, layers: int) -> Callable[[int], tuple[float, float, float]]:
    """Returns a step function, from a length to the step's CPU seconds, seconds and loss."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 176, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        num_hidden_layers=layers, vocab_size=_VOCABULARY, use_cache=False, **sizes
    )
    model = transformers.LlamaForCausalLM(config)
    torch.compile(lambda x: x.sin() + 1)(torch.ones(64))
    loss = CONTENDERS[name](model, lambda ids: model(input_ids=ids, labels=ids).loss)

    def step(length: int) -> tuple[float, float, float]:
        ids = torch.randint(_VOCABULARY, (_ROWS, length), generator=torch.manual_seed(length))
        used, start = sum(os.times()[:4]), time.perf_counter()
        (value := loss(ids)).backward()
        model.zero_grad()
        return sum(os.times()[:4]) - used, time.perf_counter() - start, value.item()

    return step


def measure(names: list[str], layers: int, lengths: tuple[int, ...], rounds: int) -> list[Any]:
    steps, waits, losses = {}, {}, []
    with ExitStack() as stack, mock.patch.dict(os.environ, TORCHINDUCTOR_COMPILE_THREADS="1"):
        for name in names:
            steps[name] = stack.enter_context(in_process(stepper, name, layers))
            waits[name], _, values = zip(*map(steps[name], lengths), strict=True)
            losses.append(values[-1])
            typer.echo(f"{name}: {', '.join(f'{each:.0f} s' for each in waits[name])}", err=True)
        timed = [{name: steps[name](lengths[0])[1] for name in names} for _ in range(rounds)]
    if max(losses) - min(losses) > 1e-4 * abs(losses[0]):
        raise RuntimeError(f"The contenders disagree on the loss, so no time counts: {losses}")
    ratios = {name: statistics.median(t[name] / t[names[0]] for t in timed) for name in names}
    return [{"contender": name, "waits": waits[name], "step": ratios[name]} for name in names]


def startup(
    contenders: Annotated[
        list[str] | None, typer.Argument(help=f"Of {', '.join(CONTENDERS)}. Default: all.")
    ] = None,
    layers: Annotated[int, typer.Option(min=1, help="Llama depth.")] = 16,
    lengths: Annotated[int, typer.Option(min=1, max=len(LENGTHS), help="How many to meet.")] = 3,
    rounds: Annotated[int, typer.Option(min=1, help="Alternating later steps of each.")] = 21,
    out: Out = None,
) -> None:
    """CPU seconds of the first step at each new length, beside stock and compiled blocks."""
    names = contenders or list(CONTENDERS)
    if unknown := [name for name in names if name not in CONTENDERS]:
        raise typer.BadParameter(f"{unknown[0]!r} is not one of {', '.join(CONTENDERS)}.")
    results = measure(names, layers, LENGTHS[:lengths], rounds)
    setting = {"format": FORMAT, "torch": torch.__version__, "layers": layers}
    write_json(out, setting | {"results": results})
    header = ["Contender", *(f"{n} tokens, s" for n in LENGTHS[:lengths]), f"Step / {names[0]}'s"]
    rows = (
        [r["contender"], *(f"{s:.1f}" for s in r["waits"]), f"{r['step']:.2f}"] for r in results
    )
    typer.echo(table(header, rows))
