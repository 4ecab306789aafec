"""Gives the null GPU values.

The stub's device memory is host pages, so the CPU can read and write any CUDA tensor. Each real
kernel still runs, for its checks, layouts and allocations. An emulation then fills in its results.
"""

import importlib.abc
import importlib.machinery
import os
import sys
from collections.abc import Callable
from typing import Any

from tightfit_nullgpu._values import device, kernels

_INTERPRET = "TRITON_INTERPRET"


def install() -> None:
    # Inductor must see this variable, so that it compiles no kernel, and Triton must not.
    os.environ.pop(_INTERPRET, None)
    import triton

    from tightfit_nullgpu._values import interpreter

    triton.knobs.runtime.interpret = False
    os.environ[_INTERPRET] = "1"
    device.install()
    kernels.wrap("aten")
    interpreter.install()
    sys.meta_path.insert(0, _AfterImport("bitsandbytes", kernels.wrap))


class _AfterImport(importlib.abc.MetaPathFinder):
    """Calls `then` with a package's name as soon as that package has been imported."""

    def __init__(self, name: str, then: Callable[[str], None]) -> None:
        self._name, self._then = name, then

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name) if name == self._name else None
        if spec:
            run = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (run(module), self._then(name))
        return spec
