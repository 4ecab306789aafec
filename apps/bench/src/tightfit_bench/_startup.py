"""The `startup` command: the wait before a narrow Llama trains, and at each new length.

Waits are CPU seconds of the process and its compilers, with an empty cache, once the C++ compiler
has been found. Later steps are timed in turn, at the first length.
"""

import os
import statistics
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any
from unittest import mock

import torch
import transformers
import typer
from torch.utils.checkpoint import checkpoint

import tightfit
import tightfit_regional

from ._options import Out, check_names
from ._processes import Stepper, Timed, race, save, timed
from ._table import table

LENGTHS = [128, 120, 200]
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


def _stepper(name: str, layers: int) -> Stepper:
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 176, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        num_hidden_layers=layers, vocab_size=_VOCABULARY, use_cache=False, **sizes
    )
    model = transformers.LlamaForCausalLM(config)
    torch.compile(lambda x: x.sin() + 1)(torch.ones(64))
    loss = CONTENDERS[name](model, lambda ids: model(input_ids=ids, labels=ids).loss)

    def step(length: int) -> Timed:
        ids = torch.randint(_VOCABULARY, (_ROWS, length), generator=torch.manual_seed(length))
        return timed(model, lambda: loss(ids))

    return step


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
    check_names(names, CONTENDERS, "contender")
    with mock.patch.dict(os.environ, TORCHINDUCTOR_COMPILE_THREADS="1"):
        first, later = race(_stepper, names, layers, LENGTHS[:lengths], rounds)
    results, rows = [], []
    for name in names:
        waits = [step.processor_seconds for step in first[name]]
        ratio = statistics.median(each[name] / each[names[0]] for each in later)
        results.append({"contender": name, "waits": waits, "step": ratio})
        cells = {f"{n} tokens, s": f"{s:.1f}" for n, s in zip(LENGTHS, waits, strict=False)}
        rows.append({"Contender": name, **cells, f"Step / {names[0]}'s": f"{ratio:.2f}"})
    save(out, layers, results)
    typer.echo(table(rows))
