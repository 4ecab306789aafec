"""Finds a workload by name, and builds it on a device."""

import difflib
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch

from tightfit_measure import _models, _public_models
from tightfit_measure._families import FAMILIES, from_family
from tightfit_measure._file_workload import from_file
from tightfit_measure._hub_workload import from_hub
from tightfit_measure._tuning import Lora
from tightfit_measure._workload import Workload, WorkloadError

_BUILT_IN = {
    make.__name__: make
    for make in (
        _models.transformer,
        _models.unet,
        _public_models.llama,
        _public_models.gpt2,
        _public_models.bert,
        _public_models.vit,
        _public_models.resnet,
        _public_models.wide_vocab,
        _public_models.t5,
    )
}
WORKLOADS = (*FAMILIES, *_BUILT_IN)


def load_workload(
    name: str = "transformer",
    device: torch.device | str = "cpu",
    *,
    batch_size: int | None = None,
    length: int | None = None,
    lora: Lora | int | None = None,
    dtype: torch.dtype | None = None,
) -> Workload:
    """Builds one of ``WORKLOADS``, ``file.py:function`` or ``hf:NAME_OR_FOLDER``, ready to train.

    Weights and batch are drawn with a fixed seed. Only ``hf:`` takes ``batch_size``,
    ``length`` and ``lora``: the adapters on its linear layers, or just their rank. ``dtype`` is
    that of the weights and of the batch's real numbers. Raises ``WorkloadError``.
    """
    device = _available(device)
    if isinstance(lora, int):
        lora = Lora(lora) if lora else None
    for size in (batch_size, length):
        if size is not None and size < 1:
            raise WorkloadError(f"A batch size or length of {size} is empty. Pass at least 1.")
    if (key := _key(name)) in FAMILIES:
        _refuse_hub_options(name, batch_size or length, lora)
        return load_family(key, device, dtype=dtype)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        if name.lower().startswith("hf:"):
            model, batches = from_hub(name[3:], batch_size, length, lora, dtype, device)
            batch, dtype = batches.make(batches.rows, batches.length), None
        else:
            _refuse_hub_options(name, batch_size or length, lora)
            (model, batch), batches = _build(name), None
            model = model.to(device, dtype)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise WorkloadError(f"{name} has no parameter that requires a gradient. Unfreeze some.")
    if not isinstance(batch, Mapping):
        batch = (batch,) if isinstance(batch, torch.Tensor) else tuple(batch)
    return Workload(name, model, _moved(batch, device, dtype), batches)


def load_family(
    name: str,
    device: torch.device | str = "cpu",
    *,
    real: bool = False,
    layers: int | None = None,
    length: int | None = None,
    dtype: torch.dtype | None = None,
) -> Workload:
    """Builds one of ``FAMILIES`` with LoRA and its dropout, and a batch of one row.

    The small form has 8 layers and 1,024 tokens. The ``real`` one has 2 layers at the model's own
    widths, and 16,384 tokens.
    """
    if name not in FAMILIES:
        raise WorkloadError(f"{name!r} is not a family. Choose from {', '.join(FAMILIES)}.")
    device = _available(device)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        with device if real else nullcontext():  # A CPU takes long to draw so many weights.
            model, batches = from_family(name, real, layers, length, dtype, device)
        batch = batches.make(batches.rows, batches.length)
    return Workload(name, model, _moved(batch, device, None), batches)


def _key(name: str) -> str:
    return name.strip().lower().replace("-", "_")


def _available(device: torch.device | str) -> torch.device:
    kind, _, index = str(device).lower().partition(":")
    if kind not in ("cpu", "cuda") or (index and not index.isdecimal()):
        raise WorkloadError(
            f"{str(device)!r} is not a device with meters. Use cpu, cuda or cuda:N."
        )
    if kind == "cpu":
        return torch.device("cpu")
    if int(index or 0) >= torch.cuda.device_count():
        raise WorkloadError(
            f"{str(device)!r} is not available: torch sees {torch.cuda.device_count()} CUDA "
            "devices. Use cpu."
        )
    return torch.device(str(device).lower())


def _refuse_hub_options(name: str, size: int | None, lora: Lora | None) -> None:
    if size:
        raise WorkloadError(
            f"{name} brings its own batch; only hf: workloads take a batch size or a length. "
            "Leave them out."
        )
    if lora:
        raise WorkloadError(
            f"LoRA of rank {lora.rank} cannot be added to {name}: only hf: workloads take it. "
            "Leave it out, or add the adapters in a file.py:function."
        )


def _build(name: str) -> tuple[torch.nn.Module, Any]:
    file, _, function = (name, "", "") if name.endswith(".py") else name.rpartition(":")
    if file.endswith(".py"):
        return from_file(file, function)
    if (key := _key(name)) in _BUILT_IN:
        return _BUILT_IN[key]()
    guess = "".join(
        f" Did you mean {near!r}?" for near in difflib.get_close_matches(key, WORKLOADS, 1)
    )
    raise WorkloadError(
        f"{name!r} is not a workload.{guess} Choose from {', '.join(WORKLOADS)}, "
        "or write file.py:function or hf:NAME_OR_FOLDER."
    )


def _moved(value: Any, device: torch.device, dtype: torch.dtype | None) -> Any:
    if isinstance(value, torch.Tensor):
        dtype = dtype if value.is_floating_point() else None
        return value.detach().to(device, dtype).requires_grad_(value.requires_grad)
    if isinstance(value, Mapping):
        return {key: _moved(item, device, dtype) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [_moved(item, device, dtype) for item in value]
        return getattr(type(value), "_make", type(value))(items)  # named tuples have _make
    return value
