"""The CPU device: a recording is a list of real kernels, bound to raw addresses.

As on CUDA, a capture runs nothing and a recording keeps no memory alive, so a mistake about
liveness corrupts real data here too.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tightfit_graphtree import _torch
from tightfit_graphtree._memory.device import Replay, Submit
from tightfit_graphtree._view import by_address


class Cpu:
    where = torch.device("cpu")
    alignment = 64

    def allocate(self, nbytes: int) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=self.where)

    def capture(
        self, body: Callable[[Submit], None], generators: Sequence[torch.Generator]
    ) -> Replay:
        kernels: list[Callable[[], object]] = []

        def submit(run: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
            args, kwargs = _torch.map_tensors(by_address, (tuple(args), kwargs))
            kernels.append(functools.partial(_torch.unwrapped(run), *args, **kwargs))

        def replay() -> None:
            for kernel in kernels:
                kernel()

        body(submit)
        return replay

    def order(self, segments: Sequence[torch.Tensor]) -> None:
        """Does nothing, since a CPU kernel has finished when it returns."""

    def release(self) -> None:
        """Does nothing, since the CPU keeps no state outside the recordings."""
