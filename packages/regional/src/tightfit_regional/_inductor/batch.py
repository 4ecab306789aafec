"""Builds the C++ kernels of many pieces as one library.

Building a small kernel is mostly spent on headers and on templates that all kernels share.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from tightfit_regional import _torch

_INTEGER = "int64_t"


class Batch:
    """Collects C++ kernels, and builds them into a library with one function.

    The function takes a kernel's number, then its tensors and integers, padded to fixed counts.
    """

    def __init__(self) -> None:
        self._kernels: list[tuple[str, Sequence[str]]] = []

    def add(self, types: Sequence[str], source: str) -> Callable[..., None]:
        """Returns a function that runs the kernel. Its first call builds the library if need be."""
        tensors = _tensors(types)
        if not tensors or not all(kind.endswith(_INTEGER) for kind in types[tensors:]):
            return _torch.cpp_kernel(types, source)
        number, integers = len(self._kernels), len(types) - tensors
        self._kernels.append((source, types))

        def kernel(*args: Any) -> None:
            run, most_tensors, zeros = self._library
            run(number, *args[:1] * (most_tensors - tensors), *args, *zeros[integers:])

        return kernel

    @property
    def is_built(self) -> bool:
        return "_library" in vars(self)

    def build(self) -> None:
        if self._kernels:
            self._library  # noqa: B018

    @cached_property
    def _library(self) -> tuple[Callable[..., None], int, list[int]]:
        tensors = max(_tensors(types) for _, types in self._kernels)
        integers = max(len(types) - _tensors(types) for _, types in self._kernels)
        parts, cases = [], []
        for number, (source, types) in enumerate(self._kernels):
            parts.append(f"#define kernel kernel_{number}\n{source}\n#undef kernel\n")
            numbered = enumerate(types, 1 + tensors - _tensors(types))
            arguments = ", ".join(f"({kind}) a{i}" for i, kind in numbered)
            cases.append(f"case {number}: return kernel_{number}({arguments});")
        every = [_INTEGER, *["char*"] * tensors, *[_INTEGER] * integers]
        names = ", ".join(f"{kind} a{i}" for i, kind in enumerate(every))
        entry = f'extern "C" void kernel({names}) {{ switch (a0) {{ {" ".join(cases)} }} }}\n'
        return _torch.cpp_kernel(every, "".join([*parts, entry])), tensors, [0] * integers


def _tensors(types: Sequence[str]) -> int:
    return sum(kind.endswith("*") for kind in types)
