"""Builds the workload ``file.py:function`` by running the user's file."""

import difflib
import hashlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from tightfit_measure._workload import WorkloadError


def from_file(file: str, function: str) -> tuple[torch.nn.Module, Any]:
    path = Path(file).expanduser()
    if not path.is_file():
        raise WorkloadError(f"{file}: no such file. A workload is written file.py:function.")
    with _blaming(path):
        module = _import(path.resolve())
    make = getattr(module, function, None)
    if not callable(make):
        defined = [
            name
            for name, value in vars(module).items()
            if inspect.isfunction(value) and value.__module__ == module.__name__
        ]
        near = difflib.get_close_matches(function, defined, n=1) or defined[:1] or ["function"]
        problem = f"has no function {function!r}" if function else "needs a function after it"
        raise WorkloadError(
            f"{file} {problem}. Name one that returns (model, batch), as in {file}:{near[0]}."
        )
    with _blaming(path):
        built = make()
    match built:
        case (torch.nn.Module() as model, torch.Tensor() | Mapping() | tuple() | list() as batch):
            return model, batch
    parts = built if isinstance(built, tuple | list) else [built]
    raise WorkloadError(
        f"{file}:{function} returned ({', '.join(type(part).__name__ for part in parts)}). "
        "Return (model, batch): an nn.Module, and a dict, a tuple or a tensor of its inputs."
    )


def _import(path: Path) -> ModuleType:
    """Imports the file with its folder on ``sys.path``, so it can import its neighbours."""
    name = f"tightfit_workload_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)  # Dynamo looks it up there
    spec.loader.exec_module(module)
    return module


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f":{frame.lineno}" for frame in frames if Path(frame.filename) == path.resolve()]
        where = f"{path}{lines[-1] if lines else ''}"
        raise WorkloadError(f"{where}: {type(error).__name__}: {error}") from error
