"""Computes from shapes what a `Probe` would measure on a GPU that this machine does not have.

A probe's fallback estimates are generous, since a real step must stay within them. For loops and
attention they would inflate the lowest peak a lot, so this module estimates those more closely.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule, Node

from tightfit_graph._extract.extract import Fusion, extract
from tightfit_graph._extract.probe import Probe
from tightfit_graph._extract.trial import Reading
from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._fx import work as _work
from tightfit_graph._fx.programs import ADD_PRODUCT, Program
from tightfit_graph._problem import Card, Problem
from tightfit_graph._runs.attention_kernels import FREE_SEQUENCES, SEQUENCE_ROWS

_SUM = 4
"""Bytes of a float32 accumulator. Every attention kernel sums the queries' gradient in one."""
_WIDEST_IN_REGISTERS = 128
"""For wider heads in 16 bits, the memory-efficient kernel sums one more result in memory."""
_WITH_BIAS = 2**20
"""The workspace of cuBLASLt, which runs each matmul that has a bias."""
_BOOLEANS = 2
"""Bytes of boolean temporaries per element of a mask's tile, beside the tile and its copy."""


class Reckoner(Probe):
    """A probe that runs nothing. `fusion` is as for `extract`, and stands in for a compiler."""

    def __init__(
        self, sizes: Mapping[str, int], card: Card, fusion: Callable[[GraphModule], Fusion]
    ) -> None:
        super().__init__(sizes, limit=-1)
        self._card, self._fusion = card, fusion

    def _measured(self, joint: GraphModule, problem: Problem) -> Problem:
        problem, cuda = super()._measured(joint, problem), torch.device("cuda")
        blocks = (replace(s, bytes=_work.rounded(s.bytes, cuda)) for s in problem.storages)
        return replace(problem, storages=tuple(blocks))

    def _extracted(self, body: GraphModule) -> Problem:
        outputs = len(_nodes.results(body.graph))
        return extract(body, num_fwd_outputs=outputs, fusion=self._fusion, card=self._card)

    def _read_program(self, node: Node, program: Program, args: Sequence[Any]) -> Reading | None:
        if program.is_loop:
            return super()._read_program(node, program, args)
        tensors, settings = args[1], program.settings
        if program.name == "mask_spans":
            size = _mask_bytes(tensors, settings["tile"], self._integer(args[2][2]), _SUM)
        else:
            size = self._tiled_attention(tensors, settings, program.name.endswith("backward"))
            if settings["has_blocks"]:
                size = max(size, self._in_blocks(tensors, settings))
        return Reading(self._integer(size), (), None)

    def _read_call(
        self, node: Node, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Reading | None:
        name = _nodes.name(node.target)
        if node.target is ADD_PRODUCT and self._card:  # A GPU accumulates in float32 with no copy.
            return Reading(self._card.blas_workspace, (), None)
        if name == "aten.addmm" and args[0].dim() == 1:
            return Reading(_WITH_BIAS, (), None)
        if not name.startswith("aten._scaled_dot_product"):
            return None
        is_backward = name.endswith("backward")
        query, key = args[is_backward:][:2]
        each = _sums(query, is_backward) if "efficient" in name else _SUM * is_backward
        if is_backward and query.size(1) != key.size(1):  # A gradient for each query's head.
            each += 2 * query.element_size()
        *rows, width = map(self._integer, query.shape)
        return Reading(math.prod(rows) * (each * width + _SUM * is_backward), (), None)

    def _tiled_attention(self, tensors: Sequence[Any], settings: Any, is_backward: bool) -> int:
        """Returns the larger workspace of two paths: with a mask tile, and with a causal mask."""
        query, key, _, *rest = tensors
        batch, count, queries, width = map(self._integer, query.shape)
        _, shared, keys, _ = map(self._integer, key.shape)
        heads, size = settings["heads"], query.element_size()
        of_queries, of_keys = (batch * heads * rows * width for rows in (queries, keys))
        together = max(heads * shared // count, 1)
        held = 2 * size * of_keys * (together > 1 and shared < count)  # the repeated heads
        each = size + _sums(query, is_backward)
        if is_backward:
            held += 2 * size * of_keys + 2 * _SUM * (size < _SUM) * batch * together * keys * width
            each += _SUM * (heads < count)  # A slice of the heads is made contiguous.
        if not settings["is_masked"]:
            return int(held + each * of_queries)
        tile, parts = (
            min(settings["tile"], queries),
            rest[3 * is_backward + 2 * settings["has_spans"] :],
        )
        masked = self._integer(_mask_bytes(parts, tile, keys, size, heads))
        masked += (each + _SUM * is_backward) * of_queries * tile // queries
        return int(held + max(each * of_queries, masked))

    def _in_blocks(self, tensors: Sequence[Any], settings: Any) -> int:
        """Returns the workspace of flash attention over a mask's blocks, with results summed."""
        query, key, heads, size = *tensors[:2], settings["heads"], tensors[0].element_size()
        batch, count, queries, width = map(self._integer, query.shape)
        _, shared, keys, _ = map(self._integer, key.shape)
        together, is_split = max(heads * shared // count, 1), heads < count
        of_queries, of_keys = batch * heads * queries * width, batch * together * keys * width
        held = size * (of_queries + 2 * of_keys * (len(settings["orders"]) == 3)) * (1 + is_split)
        for each, elements in zip(tensors, (of_queries, of_keys, of_keys), strict=False):
            step, _, row_step, _ = map(self._integer, each.stride())
            is_copied = batch > 1 and step != row_step * self._integer(each.size(2))
            held += size * elements * is_copied
        if len(settings["orders"]) == 3:
            held += _SUM * (of_queries + SEQUENCE_ROWS * FREE_SEQUENCES * heads * width)
            held += 2 * size * of_queries * is_split  # The output and its gradient are packed.
            held += 2 * size * of_keys * heads // together * (together < heads)
            held += 2 * _SUM * of_keys * (heads * shared < count)
        return int(held)


def _sums(query: torch.Tensor, is_backward: bool) -> int:
    is_wide = query.element_size() < _SUM and query.size(3) > _WIDEST_IN_REGISTERS
    return _SUM * (is_backward + is_wide)


def _mask_bytes(parts: Sequence[Any], tile: int, keys: int, size: int, heads: int = 1) -> Any:
    """Returns the bytes of one mask tile, whose batch and heads are those of its operands."""
    leading = [_work.shape(part)[:2] for part in parts if part.dim() == 4]
    rows = _work.largest(1, *(sides[0] for sides in leading))
    heads = heads if any(sides[1] != 1 for sides in leading) else 1
    return rows * heads * tile * keys * (2 * size + _BOOLEANS)
