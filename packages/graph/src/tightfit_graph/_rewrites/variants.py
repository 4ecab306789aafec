"""Offers joint graphs tiled further and further: the loss head, attention, MLPs, then the rest."""

import contextlib
import copy
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from torch.fx import Graph, GraphModule, Node

from tightfit_graph import _torch
from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._fx import work as _work
from tightfit_graph._fx.gathers import HEAD_GROUP
from tightfit_graph._fx.simplify import simplify
from tightfit_graph._rewrites import attention
from tightfit_graph._rewrites.dropout import hash_inductors_masks, tentatively_hashed
from tightfit_graph._rewrites.grids.experts import tile_experts
from tightfit_graph._rewrites.grids.loop import Request
from tightfit_graph._rewrites.grids.squares import tile_squares
from tightfit_graph._rewrites.leftovers import unrecognized
from tightfit_graph._rewrites.regions import columns, sizing, wide
from tightfit_graph._rewrites.regions.by_columns import has_short_weight, loop_over_columns
from tightfit_graph._rewrites.regions.early import scale_afterwards, separate_returned
from tightfit_graph._rewrites.regions.loop import Fusion, Looper
from tightfit_graph._rewrites.regions.narrow import narrow_regions, rows_of_heads
from tightfit_graph._rewrites.regions.primitives import spell_out
from tightfit_graph._rewrites.regions.region import Region
from tightfit_graph._rewrites.regions.row_ops import dims, kind_of, shape, traced
from tightfit_graph._rewrites.regions.sparse_sums import sum_in_place
from tightfit_graph._rewrites.writer import UnsuitableError, changing, place_of

Telling = Callable[[str], None]
_Sizing = Callable[[Region, bool], int]
"""Returns the rows in a head's tile, or 0 to leave it whole. It is told if the form is early."""
_Form = Literal["early", "late", "columns"]
"""Where a head's gradients are made: in forward, in backward, or the weight's in its own loop."""

_MOST_HEADS = 8
"""The most loss heads to try, largest first. Each costs a copy of the graph."""


def tiled(
    joint: GraphModule,
    *,
    num_fwd_outputs: int,
    fusion: Fusion = lambda _: {},
    heads: bool = True,
    may_wait: bool = True,
    on_refusal: Telling = lambda _: None,
) -> Iterator[GraphModule]:
    """Yields rewritten copies of `joint`, each with more of its work in tiles.

    If `heads` is set and there is a loss head, two forms of it come first. The fast form computes
    the head's gradients in forward, so that nothing is projected twice. The small form has finer
    tiles, and never holds a large gradient of the head's weight twice. The next copy also tiles
    attention that is spelled out, and the one after it the MLPs and experts. The next has finer
    tiles, and adds norms, projections and the heads of fused attention. If a head has a large
    16-bit weight, the last is like that one, and makes the weight's gradient by columns.

    `on_refusal` is called with the reason for each tile region that stays whole.
    `fusion` is as for `extract`, and `may_wait` as for `without_square_masks`.
    """
    reasons: list[str] = []

    def refuse(reason: str) -> None:
        reasons.append(reason)
        on_refusal(reason)

    tiler, graph = _Tiler(joint, num_fwd_outputs, fusion, refuse, may_wait), joint.graph
    for graph in tiler.heads() if heads else ():
        yield tiler.module(tiler.copy(graph))
    if tiler.tile_grids(tile_squares, coarse := tiler.copy(graph), is_fine=False):
        yield tiler.module(tiler.copy(coarse))
    if tiler.tile_grids(tile_experts, coarse, False) | tiler.tile_wide(coarse, is_fine=False):
        yield tiler.module(coarse)
    is_done = tiler.tile_finely(fine := tiler.copy(graph))
    finest = tiler.module(fine)
    for reason in unrecognized(joint.graph, fine, num_fwd_outputs, fusion(finest), reasons):
        on_refusal(reason)
    if is_done:
        yield finest
    if heads and (columnwise := tiler.heads_by_columns()):
        replace(tiler, on_refusal=lambda _: None).tile_finely(columnwise)
        yield tiler.module(columnwise)


def without_square_masks(joint: GraphModule, *, may_wait: bool = True) -> None:
    """Rewrites long masked attention and Inductor's dropout in place.

    The result is no slower, so it is not a variant. Without `may_wait`, as under a CUDA graph, a
    mask on a GPU is not checked for being causal.
    """
    hash_inductors_masks(joint.graph)
    if any("attention" in _nodes.name(node.target) for node in joint.graph.nodes):
        simplify(joint.graph)
        attention.unmask(joint.graph, may_wait)


def tile_gathered_heads(
    joint: GraphModule,
    *,
    num_fwd_outputs: int,
    fusion: Fusion = lambda _: {},
    unguarded: Collection[str] = (),
    on_refusal: Telling = lambda _: None,
) -> None:
    """Tiles, in place, each loss head whose logits are gathered from the ranks that split it.

    Each tile has its own gather, and all ranks must run the same gathers whatever their budgets.
    So this is not a variant, and nothing in it depends on the sizes that a rank happened to trace.
    A head whose rows fit in one tile stays whole, and a guard has Dynamo trace again when that
    changes. If its rows depend on one of the `unguarded` symbols, it is always tiled.
    """
    is_decided = HEAD_GROUP in joint.graph.output_node().meta
    if is_decided or not any(map(wide.is_head, columns.joins(joint.graph))):
        return
    tiler = _Tiler(joint, num_fwd_outputs, fusion, on_refusal)
    graph = merged = tiler.copy(joint.graph)
    roots = [columns.as_one_op(join) for join in columns.joins(graph) if wide.is_head(join)]
    for root in roots[:_MOST_HEADS]:
        graph = tiler.head(graph, root, partial(_gathered_tile, unguarded))
    if graph is not merged:
        columns.spell_out_gathers(graph)
        simplify(graph)
        joint.graph = graph
    joint.graph.output_node().meta[HEAD_GROUP] = _nodes.group_name(roots[0])


def _gathered_tile(unguarded: Collection[str], head: Region, _: bool) -> int:
    if _torch.traced_size(head.rows) is None:
        raise UnsuitableError("the data decides its rows")
    tile, symbols = sizing.rows_for_gathered(head), _torch.symbols_in([head.rows])
    return tile if tile and (any(s.name in unguarded for s in symbols) or head.rows > tile) else 0


def _own_tile(is_fine: bool, head: Region, is_early: bool) -> int:
    if is_early and is_fine and sizing.is_smaller_late(head):
        raise UnsuitableError("the small form would hold its weight's gradient twice")
    return head.tile_for(sizing.for_head(head.root, is_fine))


@dataclass(frozen=True)
class _Tiler:
    joint: GraphModule
    outputs: int
    fusion: Fusion
    on_refusal: Telling
    may_wait: bool = True

    def module(self, graph: Graph) -> GraphModule:
        """Returns a module that owns `graph`, after simplifying the graph in place."""
        simplify(graph)
        sum_in_place(graph)
        return _torch.module(self.joint, graph)

    def heads(self) -> Iterator[Graph]:
        roots = self._head_roots()
        for is_fine in (False, True):
            graph = self.joint.graph
            for root in roots:
                graph = self.head(graph, root, partial(_own_tile, is_fine))
            if graph is self.joint.graph:
                return
            yield graph

    def heads_by_columns(self) -> Graph | None:
        """Returns a copy with the small form of each head, if any gets its gradient by columns."""
        roots, graph, size = self._head_roots(), self.joint.graph, partial(_own_tile, True)
        for root in filter(has_short_weight, roots):
            with contextlib.suppress(UnsuitableError):
                graph = self._split(graph, root.name, size, "columns")
        if graph is self.joint.graph:
            return None
        for root in roots:
            graph = self.head(graph, root, size)
        return graph

    def head(self, whole: Graph, root: Node, size: _Sizing) -> Graph:
        """Returns a copy with one head tiled, in the early form if it has one, or else `whole`."""
        with contextlib.suppress(UnsuitableError):
            return self._split(whole, root.name, size, "early")
        try:
            return self._split(whole, root.name, size, "late")
        except UnsuitableError as reason:
            self.on_refusal(f"The loss head at {place_of(root)} stays whole: {reason}.")
            return whole

    def tile_finely(self, graph: Graph) -> bool:
        """Puts all that it can in the finest tiles, but the heads. Returns True if there is any."""
        for reason in attention.unmask(graph, self.may_wait, every=True):
            self.on_refusal(reason)
        is_done = attention.split_heads(graph)
        for finder in (tile_squares, tile_experts):
            is_done |= self.tile_grids(finder, graph, is_fine=True)
        return is_done | self.tile_wide(graph, is_fine=True) | self.tile_narrow(graph)

    def tile_grids(self, finder: Callable[[Request], bool], graph: Graph, is_fine: bool) -> bool:
        """Tiles what `tile_squares` or `tile_experts` finds. Returns True if there is any."""
        how = self._looper(graph), is_fine, self.may_wait, self.on_refusal
        if is_done := finder(Request(graph, self.outputs, *how)):
            simplify(graph)
        return is_done

    def tile_wide(self, graph: Graph, is_fine: bool) -> bool:
        roots = wide.widening(graph, self.outputs)
        roots = [root for root in roots if sizing.for_mlp(root, is_fine) and not wide.is_head(root)]
        # A layer that is split by rows seems to widen them, but its result goes to a collective.
        roots = [x for x in roots if not any(map(_nodes.is_collective, wide.before_products(x)))]
        if not roots:
            return False
        spell_out(graph, set().union(*map(wide.before_products, roots)))
        simplify(graph)
        looper, is_done = self._looper(graph), False
        minor = {x for x in roots if sizing.is_adapter(x) or wide.feeds_attention(x)}
        for root in (root for root in roots if not _torch.is_erased(root)):
            try:
                with tentatively_hashed(wide.before_products(root)):
                    region, tiles = wide.follow(root), sizing.for_mlp(root, is_fine)
                    forward = wide.needed_by_forward(graph, self.outputs)
                    looper.replace(region, region.tile_for(tiles), forward)
                is_done = True
            except UnsuitableError as reason:
                if root not in minor:
                    self.on_refusal(f"The wide region at {place_of(root)} stays whole: {reason}.")
        return is_done

    def tile_narrow(self, graph: Graph) -> bool:
        simplify(graph)
        products = [n for n in graph.nodes if kind_of(n) == "product" and len(shape(n)) == 2]
        if not products:
            return False
        heads = filter(wide.is_head, wide.widening(graph, self.outputs))
        widths = {_width(root) for root in heads if not sizing.is_adapter(root)}
        logits = {node for node in graph.nodes if _width(node) in widths}
        rows = max((shape(node)[0] for node in products), key=traced)
        with tentatively_hashed(graph.nodes):
            counts = [rows, *rows_of_heads(graph, rows)]
            return sum(self._tile_rows(graph, each, logits) for each in counts) > 0

    def _tile_rows(self, graph: Graph, rows: Any, skipped: Collection[Node]) -> bool:
        looper, fused = self._looper(graph), self.fusion(_torch.module(self.joint, graph))
        is_done = False
        for region, side in narrow_regions(graph, rows, skipped):
            if tiles := sizing.for_narrow(region, fused):
                with contextlib.suppress(UnsuitableError):  # Its ops stay as they are.
                    looper.loop(region, [region.root, *region.ends], region.tile_for(tiles), side)
                    is_done = True
        return is_done

    def copy(self, graph: Graph) -> Graph:
        """Returns a copy that finds its constants and subgraphs through the joint module."""
        graph = copy.deepcopy(graph)
        graph.owning_module = self.joint
        return graph

    def _looper(self, graph: Graph) -> Looper:
        return Looper(self.fusion, changing(graph))

    def _head_roots(self) -> list[Node]:
        roots = [*filter(wide.is_head, wide.widening(self.joint.graph, self.outputs))]
        if gathered := columns.joins(self.joint.graph):  # A variant may change no collective.
            roots = [root for root in roots if wide.before_products(root).isdisjoint(gathered)]
        return roots[:_MOST_HEADS]

    def _split(self, whole: Graph, name: str, size: _Sizing, form: _Form) -> Graph:
        """Returns a copy with one head tiled, or `whole` if an earlier head covers it."""
        graph = self.copy(whole)
        root = next((node for node in graph.nodes if node.name == name), None)
        if root is None:
            return whole
        near = _nodes.with_descendants([root])
        losses = {node for node in near if "nll_loss" in _nodes.name(node.target)}
        spell_out(graph, losses | wide.before_products(root) | _into_shards(root, near))
        simplify(graph)
        if not root.users:
            return whole
        head, forward = wide.follow(root), wide.needed_by_forward(graph, self.outputs)
        if not (tile := size(head, form == "early")):
            return whole
        if form == "columns":
            loop_over_columns(head, self._looper(graph))
            simplify(graph)
            head = wide.follow(root)
        elif form == "early":
            if kind_of(root) == "ranks":
                separate_returned(head)
                simplify(graph)
                head = wide.follow(root)
            scale_afterwards(head, forward)
            simplify(graph)
            head = wide.follow(root)
            forward = _nodes.with_ancestors(head.members)
            for node in forward:
                if _torch.traced_side(node) == "backward":
                    node.meta["partitioner_tag"] = "is_forward"
        self._looper(graph).replace(head, tile, forward)
        return graph


def _into_shards(root: Node, near: set[Node]) -> set[Node]:
    """Returns the splits that may take a rank's columns from the gradient of gathered logits."""
    splits = (node for node in near if "split" in _nodes.name(node.target))
    return {node for node in splits if kind_of(root) == "ranks" and dims(node) == {-1}}


def _width(node: Node) -> Any:
    found = _work.tensors([_nodes.value(node)])
    return _work.shape(found[0])[-1] if len(found) == 1 and found[0].dim() else None
