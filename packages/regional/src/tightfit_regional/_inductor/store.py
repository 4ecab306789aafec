"""Lowers and builds each distinct piece once, for all the graphs and plans of one compiler."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from torch.fx import GraphModule

from tightfit_regional import _torch
from tightfit_regional._compiler import Boxed
from tightfit_regional._inductor.batch import Batch
from tightfit_regional._inductor.generated import Generated
from tightfit_regional._pieces.outline import Piece

T = TypeVar("T")


class Store:
    """A cache of pieces. Code is generated first and built later, so rejected code is not built.

    `settings` must describe all that changes a piece's code, other than the piece itself.
    """

    def __init__(self) -> None:
        self._batch, self.status = Batch(), ""
        self._generated: dict[tuple[str, str], Generated] = {}
        self._compiled: dict[tuple[str, str], Boxed] = {}
        self._functions: dict[str, Boxed] = {}
        self._kernels: dict[str, Callable[..., None]] = {}
        self._bodies: list[GraphModule] = []

    def generated(
        self, piece: Piece, generate: Callable[[GraphModule], Generated], settings: str = ""
    ) -> Generated:
        """Returns Inductor's code for `piece`, calling `generate` only if the piece is new."""
        return self._once(self._generated, piece, generate, settings)

    def compiled(self, piece: Piece, build: Callable[[GraphModule], Boxed], settings: str) -> Boxed:
        """Returns `piece` as a function, calling `build` only if the piece is new."""
        return self._once(self._compiled, piece, build, settings)

    def function(self, code: Generated) -> Boxed:
        """Returns generated code as a function. Its C++ kernels wait for `build`."""
        source, lowered = code
        if source not in self._functions:
            if self._batch.is_built:
                self._batch = Batch()
            self.status = f"piece {len(self._functions) + 1} of {len(self._generated)}"
            self._functions[source] = _torch.load(source, lowered, self._kernel)
            self.status = ""
        return self._functions[source]

    def build(self) -> None:
        """Builds the waiting C++ kernels now. Otherwise the first call of one builds them all."""
        self.status = f"C++ for {len(self._functions)} pieces"
        try:
            self._batch.build()
        finally:
            self.status = ""

    def _once(
        self,
        known: dict[tuple[str, str], T],
        piece: Piece,
        make: Callable[[GraphModule], T],
        settings: str,
    ) -> T:
        if (key := (settings, piece.key)) not in known:
            self.status = f"distinct piece {len(known) + 1}"
            known[key] = make(piece.module())
            # The key names a subgraph's constants by `id`, so they must stay alive.
            self._bodies += piece.attributes.values()
            self.status = ""
        return known[key]

    def _kernel(self, types: Sequence[str], source: str) -> Callable[..., None]:
        """Returns a C++ kernel, which pieces share if they differ only in their library calls."""
        if source not in self._kernels:
            self._kernels[source] = self._batch.add(types, source)
        return self._kernels[source]
