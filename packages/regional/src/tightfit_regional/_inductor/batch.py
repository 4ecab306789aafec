"""Builds the C++ kernels of many pieces as one library.

Most of the time of building a small kernel goes on headers, and on the templates that all use.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from tightfit_regional import _torch

_INTEGER = "int64_t"


class Batch:
    """The library has one function, which takes a kernel's number and its arguments as integers."""

    def __init__(self) -> None:
        self._kernels: dict[str, Sequence[str]] = {}

    def add(self, types: Sequence[str], source: str) -> Callable[..., None]:
        """The kernel, as generated code calls it. Its first call builds the library."""
        are_pointers = [kind.endswith("*") for kind in types]
        if not all(kind.endswith(("*", _INTEGER)) for kind in types):
            return _torch.cpp_kernel(types, source)
        self._kernels.setdefault(source, types)
        number = list(self._kernels).index(source)

        def kernel(*args: Any) -> None:
            run, padding = self._library
            values = [a.data_ptr() if p else a for a, p in zip(args, are_pointers, strict=True)]
            run(number, *values, *padding[len(args) :])

        return kernel

    @property
    def is_built(self) -> bool:
        return "_library" in vars(self)

    def build(self) -> None:
        if self._kernels:
            self._library  # noqa: B018

    @cached_property
    def _library(self) -> tuple[Callable[..., None], list[int]]:
        most = max(map(len, self._kernels.values()))
        parts, cases = [], []
        for number, (source, types) in enumerate(self._kernels.items()):
            parts.append(f"#define kernel kernel_{number}\n{source}\n#undef kernel\n")
            arguments = ", ".join(f"({kind}) a{i}" for i, kind in enumerate(types))
            cases.append(f"case {number}: return kernel_{number}({arguments});")
        names = ", ".join(f"{_INTEGER} {name}" for name in ["n", *(f"a{i}" for i in range(most))])
        entry = f'extern "C" void kernel({names}) {{ switch (n) {{ {" ".join(cases)} }} }}\n'
        return _torch.cpp_kernel([_INTEGER] * (most + 1), "".join([*parts, entry])), [0] * most
