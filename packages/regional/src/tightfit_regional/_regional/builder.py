"""Replaces the marked runs of ops in one graph by calls of Inductor's code."""

import logging
from collections.abc import Hashable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from torch.fx import GraphModule, Node

from tightfit_regional import _torch
from tightfit_regional._compiler import Role
from tightfit_regional._inductor.settings import needs_whole_graphs, untimed
from tightfit_regional._inductor.store import Store
from tightfit_regional._nodes import subgraphs
from tightfit_regional._pieces.outline import outline, replace
from tightfit_regional._pieces.runs import runs
from tightfit_regional._pieces.symbols import Symbols
from tightfit_regional._regional.lowering import generate, lower
from tightfit_regional._regional.marks import Mark, mark_of
from tightfit_regional._regional.peak import PeakCheck, divide

log = logging.getLogger("tightfit.regional")

_KEEPS_THE_PEAK = {
    "allow_buffer_reuse": False,  # Reuse holds a dead buffer until the next one of that size.
    "graph_partition": False,
    "layout_optimization": False,  # Another layout gives a convolution another workspace.
    "reorder_for_peak_memory": False,  # This pass cannot see which inputs a region may free.
}


class RegionBuilder:
    def __init__(
        self, store: Store, role: Role, configs: Mapping[str, Any], keep_peak: bool
    ) -> None:
        self._store, self._role, self._configs, self._keep_peak = store, role, configs, keep_peak
        self._visited: set[GraphModule] = set()

    def build(self, graph: GraphModule) -> None:
        owns_inputs = self._role == "backward" and not self._visited
        self._visited.add(graph)
        found = list(runs(graph, _region_and_settings))
        check = PeakCheck(graph, owns_inputs=owns_inputs) if self._keep_peak and found else None
        symbols = Symbols(graph.graph)
        with _torch.fusion_between_library_calls() if check else nullcontext():
            for ops in found:
                self._place(ops, symbols, check)
        for node in graph.graph.nodes:
            for body in subgraphs(node):
                if body not in self._visited:
                    self.build(body)
                    body.recompile()

    def _place(self, ops: Sequence[Node], symbols: Symbols, check: PeakCheck | None) -> None:
        piece, mark = outline(ops, symbols), mark_of(ops[0]) or Mark()
        configs = given = {**self._configs, **mark.configs}
        if check:
            configs = {**_KEEPS_THE_PEAK, **untimed(piece.body, given), **given}
        settings = f"{self._role} {sorted(configs.items())}"
        fits: bool | None = None
        if check and not configs.get("cpp_wrapper"):  # Only a Python wrapper can be read.
            write = partial(generate, configs=configs, role=self._role)
            code = self._store.generated(piece, write, settings)
            fits = check.fits(piece, ops, code)
        # The user's settings may change how kernels are built, and flex attention is a template.
        # Inductor builds such kernels itself.
        if fits and not (given or piece.attributes or needs_whole_graphs(given)):
            replace(piece, self._store.function(code))
        elif fits or not check:
            build = partial(lower, configs=configs, role=self._role)
            replace(piece, self._store.compiled(piece, build, settings))
        elif len(ops) > 1:
            for part in divide(ops):
                self._place(part, symbols, check)
        elif not subgraphs(ops[0]):
            log.warning(
                "%s of %s keeps its ATen kernel: Inductor's code for it %s the planned peak.",
                ops[0].name,
                mark,
                "cannot be checked against" if fits is None else "would exceed",
            )


def _region_and_settings(node: Node) -> Hashable | None:
    mark = mark_of(node)
    return None if mark is None else (mark.region, repr(sorted(mark.configs.items())))
