"""Which ops Inductor fuses, and the passes that make it keep the planned tensor lifetimes.

Left alone, Inductor inlines a pointwise value into a reader however far away. That keeps the
value's inputs alive, and defeats recomputation. So a value is given a buffer whenever a
library call lies between it and a reader.
"""

import operator

import torch
from torch.fx import Graph, Node

from tightfit_regional import _torch
from tightfit_regional._compiler import Fusion
from tightfit_regional._nodes import is_view

_LIBRARY_WORDS = ("convolution", "attention", "embedding_bag", "rnn", "linear")
_LIBRARY_OPS = frozenset(
    {"addmm", "baddbmm", "bmm", "inductor_seeds", "mm", "nonzero", "sort", "topk"}
    | {"_grouped_mm", "_int_mm", "_scaled_mm", "cumprod", "cumsum", "randint"}
)
_INLINED = frozenset(
    {"clone", "constant_pad_nd", "convert_element_type", "copy", "embedding", "flip", "full"}
    | {"gather", "index", "inductor_lookup_seed", "inductor_random", "iota", "repeat", "rev"}
    | {"scalar_tensor", "select_scatter", "slice_scatter", "_unsafe_index", "_unsafe_masked_index"}
    | {"fma", "lift_fresh_copy", "_low_memory_max_pool_offsets_to_indices"}
)


def fusion_of(node: Node) -> Fusion | None:
    if isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool):
        return "loop"
    if not _torch.has_generated_kernel(node):
        return None
    name = node.target.overloadpacket.__name__  # type: ignore[union-attr]
    if name in _LIBRARY_OPS or any(word in name for word in _LIBRARY_WORDS):
        return None
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return "inline" if is_pointwise or name in _INLINED else "loop"


def pin_products(graph: Graph) -> None:
    """Gives a buffer to each matrix product that is not read before the next library call.

    Inductor would merge the product into a sum that is its only reader, and so run it as late as
    the sum. A tied embedding would then keep the logits' gradient through the whole backward.
    """
    unread = None
    for node in graph.nodes:
        if unread in node.all_input_nodes:
            unread = None
        if node.op == "call_function" and not is_view(node) and fusion_of(node) is None:
            if unread:
                _store(unread)
            unread = node if node.target is torch.ops.aten.mm.default else None


def store_across_library_calls(graph: Graph) -> None:
    run = 0
    made_in: dict[Node, int] = {}
    base: dict[Node, Node] = {}
    stored: dict[Node, None] = {}
    for node in graph.nodes:
        if node.op == "call_function" and _is_alias(node, base):
            source = node.all_input_nodes[0]
            base[node] = base.get(source, source)
            continue
        if node.op not in ("call_function", "output") or node.target is _torch.store_op():
            continue
        is_fused = node.op == "call_function" and fusion_of(node) is not None
        for value in (base.get(arg, arg) for arg in node.all_input_nodes):
            if made_in.get(value, run) != run:
                stored[value] = None
        if is_fused and _reads_memory(node, base):
            made_in[node] = run
        elif is_fused:
            base[node] = node  # A constant or a range: free to inline anywhere.
        run += not is_fused and node.target is not operator.getitem
    for value in stored:
        if isinstance(value.meta.get("val"), torch.Tensor):
            _store(value)


def _store(value: Node) -> None:
    with value.graph.inserting_after(value):
        value.graph.call_function(_torch.store_op(), (value,)).meta["val"] = None


def _is_alias(node: Node, base: dict[Node, Node]) -> bool:
    if node.target is operator.getitem:
        return node.args[0] in base
    return _torch.is_view_op(node.target)


def _reads_memory(node: Node, base: dict[Node, Node]) -> bool:
    sources = (base.get(arg, arg) for arg in node.all_input_nodes)
    tensors = [source for source in sources if isinstance(source.meta.get("val"), torch.Tensor)]
    return any(base.get(source) is not source for source in tensors)
