"""Estimates an op's workspace generously from its shapes, and says if it is safe to measure."""

import math
import re
from functools import lru_cache
from typing import Any

import sympy
import torch
from torch.fx import GraphModule, Node

from tightfit_graph import _torch
from tightfit_graph._fx import gathers as _gathers
from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._fx import work as _work
from tightfit_graph._fx.kernels import launch_of
from tightfit_graph._fx.programs import ADD_PRODUCT, program_of
from tightfit_graph._fx.scans import scan_usage
from tightfit_graph._offload.ops import TRANSFERS
from tightfit_graph._problem import Card
from tightfit_graph._runs.loop import WIDENED_PARTS

_IN_ONE_KERNEL = re.compile(
    r"aten\.(_(log_)?softmax(_backward_data)?|nll_loss(2d)?_(forward|backward)|embedding|gather"
    r"|index_select|cat|clone|_to_copy|copy_?|(new_)?(empty|full|ones|zeros)(_like|_strided)?"
    r"|arange|scalar_tensor|constant_pad_nd|(select|slice)_(backward|scatter)|native_dropout"
    r"(_backward)?|(gelu|silu|tanh|sigmoid|threshold)_backward|flip|tri[lu]|repeat|roll"
    r"|scatter(_add)?_?)"
)
"""The ops that on CUDA allocate nothing but contiguous copies of their operands."""
_ACCEPTS_DUMMIES = re.compile(
    r"aten\.(.*(convolution|_norm|_pool[123]d|upsample).*|_scaled_dot_product_.*|.*embedding_dense_"
    r"backward|index|index_add_?|index_put_?|_unsafe_index(_put)?|sort|topk|cumsum"
    r"|(mse|smooth_l1|huber)_loss.*|_safe_softmax|(var|std)(_mean)?)"
)
"""Further ops whose CUDA kernels assert at most that an index is in range, as zero always is."""
_PER_ELEMENT = 8
"""Bytes per element for an unknown op, which may build int64 indices as `masked_scatter` does."""
_STAGED = 2**27
"""A CUDA reduction across rows stages partial sums of at most 8 bytes per element. Beyond this many
bytes, which occupy a large GPU, it needs at most half a byte per element."""
_FILLING_BLOCKS = 320
"""With this many blocks of 64 queries, flash attention splits no keys on any card of today."""
_MOST_SPLIT_ROWS = 12 * 400 * 64
"""The most rows that flash attention splits into: twelve waves of blocks on the largest GPU."""


def estimate(node: Node, card: Card | None) -> Any:
    """Returns an op's workspace without running the op, as an integer or a SymPy expression."""
    of_collective = _gathers.workspace(node)
    if of_collective is not None and not program_of(node):
        return of_collective
    if node.target in TRANSFERS:
        return 0
    if usage := scan_usage(node):
        return usage.workspace + (card.blas_workspace if card else 0)
    if launch := launch_of(node):  # An autotuner copies what it must restore between timings.
        restores = launch.is_tuned and launch.kernel.restore_value
        return _work.result_bytes(node) if restores else 0
    if program := program_of(node):
        of_body = _all_results(program.body, card) if program.body and program.is_loop else 0
        of_body = _work.with_sizes(of_body, program.body_sizes) if program.body_sizes else of_body
        own = program.workspace + of_body + split_keys(node)
        return own if of_collective is None else _work.largest(own, of_collective)
    if modules := _nodes.subgraphs(node):
        bodies = (_all_results(module, card) for module in modules)
        return _work.largest(*bodies) + _scores(node)
    name, inputs = _nodes.name(node.target), _work.operands(node)
    if "convolution" in name or "attention" in name:  # Each operand may change layout in a copy.
        return _bytes(inputs) + _work.result_bytes(node) + split_keys(node)
    if node.target is ADD_PRODUCT:  # On a card without the kernel, each factor may be widened.
        return _widened_factors(*inputs[1:]) + (card.blas_workspace if card else 0)
    if _work.is_product(node):
        copies = _bytes([tensor for tensor in inputs if not _has_unit_stride(tensor)])
        if card:
            return copies + card.blas_workspace
        is_widened = _torch.is_summed_in_float32(product := _nodes.value(node))
        return copies + (4 * math.prod(_work.shape(product)[-2:]) if is_widened else 0)
    if card and name == "bitsandbytes.gemm_4bit":
        return _dequantized(node) + card.blas_workspace
    if name == "aten._sparse_coo_tensor_with_dims_and_tensors":  # A view of its operands.
        return 0
    if card and (on_cuda := _on_cuda(node, inputs)) is not None:
        return on_cuda
    if name in ("aten.add_", "aten.index_put_"):  # These may cast the added values.
        return 2 * _bytes(inputs[1:])
    return _work.result_bytes(node)  # Any other op may build its result, then copy it.


def split_keys(node: Node) -> Any:
    """Returns the most workspace that flash attention's forward takes when it has few queries.

    To fill the GPU it then splits the keys, with a float32 output for each split. The number of
    splits varies irregularly with the sizes: see `num_splits_heuristic` in torch's flash_api.cpp.
    """
    if (program := program_of(node)) and program.name == "attention":
        query, key = map(_nodes.value, _torch.arguments(node)["tensors"][:2])
        if not program.settings["has_blocks"] or program.tiles > 1:
            return 0
    elif _nodes.name(node.target) == "aten._scaled_dot_product_flash_attention":
        query, key = (_nodes.value(_torch.arguments(node)[name]) for name in ("query", "key"))
    else:
        return 0
    return _split_bytes(*_work.shape(query), _work.shape(key)[2])


@lru_cache(maxsize=256)
def _split_bytes(batch: Any, heads: Any, queries: Any, width: Any, keys: Any) -> Any:
    has_few = sympy.Min(1, sympy.Max(0, _FILLING_BLOCKS - batch * heads * ((queries + 63) // 64)))
    is_narrow = isinstance(width, int) and width <= 128
    in_a_split = (256 if width <= 64 else 128) if is_narrow else 64
    splits = (keys + in_a_split - 1) // in_a_split
    rows = sympy.Min(splits * batch * heads * queries, _MOST_SPLIT_ROWS)
    return has_few * rows * ((width + 63) // 64 * 64 + 1) * torch.float32.itemsize


def cannot_assert(node: Node) -> bool:
    """True if the op's CUDA kernel is known to accept dummies. A device assert ends the process."""
    name = _nodes.name(node.target)
    is_listed = _IN_ONE_KERNEL.fullmatch(name) or _ACCEPTS_DUMMIES.fullmatch(name)
    is_arithmetic = {torch.Tag.pointwise, torch.Tag.reduction} & {*_torch.tags(node)}
    return bool(is_listed or is_arithmetic or _work.is_product(node) or program_of(node))


def _on_cuda(node: Node, inputs: list[torch.Tensor]) -> Any:
    name = _nodes.name(node.target)
    if torch.Tag.pointwise in _torch.tags(node):
        return 0
    elements = _work.largest(0, *(math.prod(_work.shape(tensor)) for tensor in inputs))
    if torch.Tag.reduction in _torch.tags(node):
        if _reduces_along_rows(node, inputs[0]):
            return _work.result_bytes(node) + _work.rounded(elements // 256, inputs[0].device)
        return _work.result_bytes(node) + sympy.Min(8 * elements, _STAGED + elements // 2)
    if _IN_ONE_KERNEL.fullmatch(name):
        return _bytes([tensor for tensor in inputs if not _torch.surely_contiguous(tensor)])
    if name.startswith("aten.") and _work.tensors(_nodes.value(node)) and not cannot_assert(node):
        return _work.result_bytes(node) + _bytes(inputs) + _PER_ELEMENT * elements
    return None


def _reduces_along_rows(node: Node, operand: torch.Tensor) -> bool:
    """True for a reduction of contiguous rows, which stages one number per 1,000 or more inputs."""
    axes = _torch.tree_leaves(_torch.arguments(node).get("dim"))
    is_whole = axes in ([], [None])
    return _torch.surely_contiguous(operand) and (
        is_whole or bool({-1, operand.dim() - 1} & {*axes})
    )


def _bytes(tensors: list[torch.Tensor]) -> Any:
    """Returns the bytes of dense copies. A slice is copied without the rest of its storage."""
    return sum(map(_work.copy_bytes, tensors))


def _dequantized(product: Node) -> Any:
    """Returns the workspace of a 4-bit matmul: the unpacked weight and two sets of its scales."""
    rows, packed = _work.operands(product)[:2]
    weights = 2 * _work.dense_bytes(packed)
    scales = torch.float32.itemsize * weights // _torch.arguments(product)["blocksize"]
    sizes = weights * rows.element_size(), scales, scales
    copy = 0 if _torch.surely_contiguous(rows) else _work.copy_bytes(rows)
    return copy + sum(_work.rounded(size, rows.device) for size in sizes)


def _widened_factors(left: torch.Tensor, right: torch.Tensor) -> Any:
    (rows, depth), columns = _work.shape(left), _work.shape(right)[1]
    larger = _work.largest(rows, columns)
    sides = rows + columns - larger, larger // WIDENED_PARTS + 1
    return sum(_work.rounded(torch.float32.itemsize * depth * side, left.device) for side in sides)


def _has_unit_stride(tensor: torch.Tensor) -> bool:
    if tensor.layout != torch.strided:
        return False
    return tensor.dim() < 2 or any(_torch.surely(step == 1) for step in tensor.stride()[-2:])


def _all_results(body: GraphModule, card: Card | None) -> Any:
    calls = [n for n in _nodes.calls(body.graph) if not (_nodes.is_view(n) or _nodes.is_getitem(n))]
    scratch = _work.largest(0, *(estimate(call, card) for call in calls))
    return sum(map(_work.result_bytes, calls)) + scratch


def _scores(node: Node) -> Any:
    """Returns the bytes of unfused flex attention's float32 score matrices: up to eight of them."""
    if not _nodes.name(node.target).startswith("flex_attention"):
        return 0
    query, key = map(_work.shape, _work.operands(node)[:2])
    return 8 * 4 * math.prod(query[:-1]) * key[-2]
