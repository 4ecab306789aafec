"""Lowers each distinct piece once, for all the graphs and plans of one compiler."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from tightfit_regional import _torch
from tightfit_regional._compiler import Boxed
from tightfit_regional._inductor.batch import Batch
from tightfit_regional._inductor.timeline import Generated
from tightfit_regional._pieces.outline import Piece


class Store:
    """Planning reads a piece's code. Only a plan that is chosen has its kernels built."""

    def __init__(self, compile_graph: Callable[[GraphModule, Sequence[Any]], Boxed]) -> None:
        self._compile, self._batch, self.status = compile_graph, Batch(), ""
        self._lowered: dict[str, Generated] = {}
        self._functions: dict[str, Boxed] = {}
        self._kernels: dict[str, Callable[..., None]] = {}

    def lowered(self, piece: Piece) -> Generated:
        key = f"{_torch.trace_of(piece.values)} {piece.fingerprint()}"
        if key not in self._lowered:
            self.status = f"distinct piece {len(self._lowered) + 1}"
            graph = _torch.copy_of(piece.module())
            with _torch.apart_from_the_graph(piece.values):
                inputs = _torch.own_values(graph)
                self._lowered[key] = _torch.generate(lambda: self._compile(graph, inputs))
            self.status = ""
        return self._lowered[key]

    def function(self, piece: Piece) -> Boxed:
        source, lowered = self.lowered(piece)
        if source not in self._functions:
            if self._batch.is_built:
                self._batch = Batch()
            self.status = f"piece {len(self._functions) + 1} of {len(self._lowered)}"
            self._functions[source] = _torch.load(source, lowered, self._kernel)
            self.status = ""
        return self._functions[source]

    def build(self) -> None:
        """The C++ kernels that are waiting. The first call of one would build them too."""
        self.status = f"C++ for {len(self._functions)} pieces"
        try:
            self._batch.build()
        finally:
            self.status = ""

    def _kernel(self, types: Sequence[str], source: str) -> Callable[..., None]:
        """Pieces that differ only in their library calls share one."""
        if source not in self._kernels:
            self._kernels[source] = self._batch.add(types, source)
        return self._kernels[source]
