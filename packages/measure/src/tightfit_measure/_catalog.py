"""Finds a workload by name, and builds it on a device."""

import difflib
from collections.abc import Mapping
from typing import Any

import torch

from tightfit_measure import _models, _public_models
from tightfit_measure._file_workload import from_file
from tightfit_measure._hub_workload import from_hub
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
WORKLOADS = tuple(_BUILT_IN)


def load_workload(
    name: str = "transformer",
    device: torch.device | str = "cpu",
    *,
    batch_size: int | None = None,
    length: int | None = None,
) -> Workload:
    """Builds one of ``WORKLOADS``, ``file.py:function`` or ``hf:NAME_OR_FOLDER``, ready to train.

    Weights and batch are drawn with a fixed seed. Only ``hf:`` takes ``batch_size`` and
    ``length``. Raises ``WorkloadError``.
    """
    device = _available(device)
    for size in (batch_size, length):
        if size is not None and size < 1:
            raise WorkloadError(f"A batch size or length of {size} is empty. Pass at least 1.")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model, batch = _build(name, batch_size, length)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise WorkloadError(f"{name} has no parameter that requires a gradient. Unfreeze some.")
    if not isinstance(batch, Mapping):
        batch = (batch,) if isinstance(batch, torch.Tensor) else tuple(batch)
    return Workload(name, model.to(device), _moved(batch, device))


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


def _build(name: str, batch_size: int | None, length: int | None) -> tuple[torch.nn.Module, Any]:
    if name.lower().startswith("hf:"):
        return from_hub(name[3:], batch_size, length)
    if batch_size or length:
        raise WorkloadError(
            f"{name} brings its own batch; only hf: workloads take a batch size or a length. "
            "Leave them out."
        )
    file, _, function = (name, "", "") if name.endswith(".py") else name.rpartition(":")
    if file.endswith(".py"):
        return from_file(file, function)
    key = name.strip().lower().replace("-", "_")
    if key in _BUILT_IN:
        return _BUILT_IN[key]()
    guess = "".join(
        f" Did you mean {near!r}?" for near in difflib.get_close_matches(key, WORKLOADS, 1)
    )
    raise WorkloadError(
        f"{name!r} is not a workload.{guess} Choose from {', '.join(WORKLOADS)}, "
        "or write file.py:function or hf:NAME_OR_FOLDER."
    )


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().to(device).requires_grad_(value.requires_grad)
    if isinstance(value, Mapping):
        return {key: _moved(item, device) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [_moved(item, device) for item in value]
        return getattr(type(value), "_make", type(value))(items)  # named tuples have _make
    return value
