"""Replaces the marked runs of one graph by Inductor's code, compiling each distinct one once."""

import logging
from collections.abc import Hashable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from torch.fx import GraphModule, Node

from tightfit_regional import _torch
from tightfit_regional._compiler import Boxed, Role
from tightfit_regional._inductor.footprint import Moment, footprint
from tightfit_regional._inductor.settings import untimed
from tightfit_regional._nodes import subgraphs
from tightfit_regional._pieces.outline import Piece, outline, replace
from tightfit_regional._pieces.runs import runs
from tightfit_regional._pieces.symbols import Symbols
from tightfit_regional._regional.allowance import Allowance, divide
from tightfit_regional._regional.lowering import lower
from tightfit_regional._regional.marks import Mark, mark_of

log = logging.getLogger("tightfit.regional")


class RegionBuilder:
    def __init__(self, role: Role, configs: Mapping[str, Any], keep_peak: bool) -> None:
        self._role, self._configs, self._keep_peak = role, configs, keep_peak
        self._compiled: dict[str, Boxed] = {}
        self._footprints: dict[str, list[Moment] | None] = {}
        self._visited: set[GraphModule] = set()

    def build(self, graph: GraphModule) -> None:
        owns_inputs = self._role == "backward" and not self._visited
        self._visited.add(graph)
        found = list(runs(graph, _region_and_settings))
        allowance = Allowance(graph.graph, owns_inputs=owns_inputs) if self._keep_peak else None
        symbols = Symbols(graph.graph)
        for ops in found:
            self._place(ops, symbols, allowance)
        for node in graph.graph.nodes:
            for body in subgraphs(node):
                if body not in self._visited:
                    self.build(body)
                    body.recompile()

    def _place(self, ops: Sequence[Node], symbols: Symbols, allowance: Allowance | None) -> None:
        piece, mark = outline(ops, symbols), mark_of(ops[0]) or Mark()
        configs = {**self._configs, **mark.configs}
        if self._keep_peak:
            configs = {**untimed(piece.body, configs), **configs}
        key = f"{sorted(configs.items())} {piece.fingerprint()}"
        if key not in self._compiled:
            with _torch.fusion_between_library_calls() if allowance else nullcontext():
                self._compiled[key] = lower(piece.module(), configs, self._role)
        if allowance is None or (
            (moments := self._footprint(key, piece)) and allowance.admits(piece, ops, moments)
        ):
            replace(piece, self._compiled[key])
        elif len(ops) > 1:
            for part in divide(ops):
                self._place(part, symbols, allowance)
        elif not subgraphs(ops[0]):
            log.warning(
                "%s of %s keeps its ATen kernel: Inductor's code for it %s the planned peak.",
                ops[0].name,
                mark,
                "would exceed" if moments else "cannot be checked against",
            )

    def _footprint(self, key: str, piece: Piece) -> list[Moment] | None:
        if key not in self._footprints:
            inputs = [node.meta["val"] for node in piece.body.find_nodes(op="placeholder")]
            self._footprints[key] = footprint(_torch.generated_source(self._compiled[key]), inputs)
        return self._footprints[key]


def _region_and_settings(node: Node) -> Hashable | None:
    mark = mark_of(node)
    return None if mark is None else (mark.region, repr(sorted(mark.configs.items())))
