"""Lets a runtime choose where Inductor's generated code keeps its buffers, and when kernels run.

The generated `call` finds its allocator and its kernels among its module's globals. So we clone the
function with a changed copy of those globals, and leave the module, which Inductor caches, alone.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch

from tightfit_regional import _torch
from tightfit_regional._compiler import Boxed
from tightfit_regional._inductor.generated import kernel_names

Allocate = Callable[[Sequence[int], Sequence[int], torch.dtype, torch.device], torch.Tensor]
"""Returns an uninitialised tensor of this shape, stride, dtype and device."""

Launch = Callable[..., Any]
"""Called as `launch(kernel, *args, **kwargs)` in place of each generated kernel."""


def placeable(compiled: Boxed) -> Boxed:
    """Adds `with_allocator`, `with_launcher` and `mutated_inputs` to a graph Inductor compiled.

    Where there is no generated Python to clone, as with `cpp_wrapper`, `compiled` is returned
    without them.
    """
    code = _torch.generated_code(compiled)
    if code is None:
        return compiled
    entry, source, mutated = code
    if _generated_call(entry) is None or "CppWrapperCodeCache" in source:
        return compiled
    return _Placeable(compiled, entry, source, mutated)


@dataclass(frozen=True, eq=False)
class _Placeable:
    compiled: Boxed
    entry: Any
    source: str
    mutated_inputs: frozenset[int]
    allocate: Allocate | None = None
    launch: Launch | None = None

    def __post_init__(self) -> None:
        vars(self)["_boxed_call"] = True  # on the instance, where `functools.wraps` will find it

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        return self._run(inputs)

    def with_allocator(self, allocate: Allocate) -> "_Placeable":
        """Returns a copy that gets its buffers from `allocate`, except those of library calls."""
        return replace(self, allocate=allocate)

    def with_launcher(self, launch: Launch) -> "_Placeable":
        """Returns a copy that passes `launch` each kernel that torch's dispatcher does not see."""
        return replace(self, launch=launch)

    @cached_property
    def _run(self) -> Boxed:
        names: dict[str, Any] = {}
        call = _generated_call(self.entry)
        if self.allocate is not None:
            for kind in ("cpu", "cuda"):
                names[f"empty_strided_{kind}"] = partial(_on, self.allocate, torch.device(kind))
        if self.launch is not None:
            for name in kernel_names(self.source):
                names[name] = _Kernel(call.__globals__[name], self.launch)
        return _around(self.entry, _rebound(call, names)) if names else self.compiled


@dataclass(frozen=True)
class _Kernel:
    """Stands in for a kernel. Generated code calls a C++ kernel, or a Triton kernel's `run`."""

    kernel: Any
    launch: Launch

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.launch(self.kernel, *args, **kwargs)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        return self.launch(self.kernel.run, *args, **kwargs)


def _on(
    allocate: Allocate,
    device: torch.device,
    shape: Sequence[int],
    stride: Sequence[int],
    dtype: torch.dtype,
) -> torch.Tensor:
    return allocate(shape, stride, dtype, device)


def _generated_call(entry: Any) -> Any:
    """Returns the generated `call`, from inside any wrapper for misaligned inputs, or None."""
    if getattr(entry, "__name__", None) == "call" and isinstance(entry, FunctionType | MethodType):
        return entry
    inner = _cells(entry).get("model")
    return None if inner is None else _generated_call(inner.cell_contents)


def _around(entry: Any, call: Any) -> Any:
    """Returns a copy of `entry` that runs `call` in place of the generated function."""
    if entry.__name__ == "call":
        return call
    cells = _cells(entry)
    cells["model"] = CellType(_around(cells["model"].cell_contents, call))
    return FunctionType(entry.__code__, entry.__globals__, closure=tuple(cells.values()))


def _cells(function: Any) -> dict[str, CellType]:
    if not isinstance(function, FunctionType):
        return {}
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _rebound(call: Any, names: Mapping[str, Any]) -> Any:
    """Returns a clone of `call`, and of its subgraphs and partitions, with `names` as globals."""
    namespace = dict(call.__globals__)

    def clone(value: Any) -> Any:
        if not isinstance(value, FunctionType) or value.__globals__ is not call.__globals__:
            return value
        return FunctionType(value.__code__, namespace, None, value.__defaults__, value.__closure__)

    namespace.update({name: clone(value) for name, value in namespace.items()} | dict(names))
    if not isinstance(call, MethodType):
        return clone(call)
    runner: Any = copy.copy(call.__self__)
    runner.partitions = [clone(partition) for partition in runner.partitions]
    return MethodType(clone(call.__func__), runner)
