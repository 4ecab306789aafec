"""Builds and runs a workload on tensors that have no memory."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tightfit_measure import _attention, _torch
from tightfit_measure._workload import WorkloadError

_SMALL = 1024


@contextmanager
def shapes_only(attention: _attention.Kernel | None = None) -> Iterator[None]:
    """Tensors made inside have a shape, a dtype and a device, but no memory and no values.

    Code that needs a value raises ``WorkloadError``. With ``attention``, the best kernel that some
    CUDA card has, attention on the CPU is traced as it would be on that card.
    """
    as_on_card = attention and _torch.cpu_attention(partial(_attention.attention, attention))
    try:
        with as_on_card or nullcontext(), _torch.faking(_keeping_schedules):
            yield
    except Exception as error:
        if isinstance(cause := error.__cause__ or error, _torch.NEEDS_VALUES):
            raise WorkloadError(
                f"{_users_line(cause)}{cause.func} needs the values of a tensor, and this workload "
                "was built with shapes only. Remove that read, or run the workload for real."
            ) from error
        raise


def _keeping_schedules(
    fake: _torch.Dispatch, op: Any, types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    """Runs an op on fake tensors, but keeps a short ``linspace`` real: models read its values."""
    kwargs = kwargs or {}
    given = _tensors((args, kwargs))
    is_known = all(not isinstance(x, _torch.FakeTensor) and _is_small(x) for x in given)
    may_run = is_known and (given or op is torch.ops.aten.linspace.default)
    try:
        result = fake(op, types, args, kwargs)
    except _torch.NEEDS_VALUES:
        if not may_run:
            raise
        return op(*args, **kwargs)
    return op(*args, **kwargs) if may_run and all(map(_is_small, _tensors(result))) else result


def _tensors(nest: object) -> list[torch.Tensor]:
    return [leaf for leaf in _torch.tree_leaves(nest) if isinstance(leaf, torch.Tensor)]


def _is_small(tensor: torch.Tensor) -> bool:
    return tensor.numel() <= _SMALL


def _users_line(error: BaseException) -> str:
    libraries = [Path(torch.__file__).parent, Path(__file__).parent]
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not any(map(Path(frame.filename).is_relative_to, libraries)):
            return f"{Path(frame.filename).name}:{frame.lineno}: "
    return ""
