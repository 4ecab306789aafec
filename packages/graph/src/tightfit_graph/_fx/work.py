"""How much memory, arithmetic and traffic an op takes, from its shapes alone.

Results are integers or SymPy expressions. Nothing here adds a guard to the ShapeEnv.
"""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node, map_arg

from tightfit_graph import _torch
from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._fx.kernels import launch_of
from tightfit_graph._fx.programs import program_of
from tightfit_graph._fx.scans import scan_usage

_CUDA_BLOCK = 512
"""Torch's CUDA allocator rounds every request up to a multiple of this."""
_INDEX = torch.int64.itemsize
_SPARSE_BYTES = "tightfit_bytes"
_PRODUCTS = {
    "aten.mm": 0,
    "aten.bmm": 0,
    "aten._int_mm": 0,
    "aten._scaled_mm": 0,
    "aten.addmm": 1,
    "aten.addmm_": 1,
    "aten.baddbmm": 1,
    "tightfit.add_product": 1,
}
"""Matrix products, with the position of the left operand."""
LOOPED_PRODUCTS = {
    "transformers.grouped_mm_fallback": 1,
    "transformers.grouped_mm_fallback_backward": 2,
}
"""The ops that stand for `_grouped_mm` where that does not trace, with their number of products."""
_CLONE_THEIR_BASE = frozenset(
    {
        "aten.copy",
        *(f"aten.{view}_scatter" for view in ("as_strided", "diagonal", "select", "slice")),
    }
)
_COSTLY = ("exp", "log", "tanh", "sin", "cos", "erf", "sigmoid", "gelu", "silu", "elu", "soft")
_OPAQUE = 200
"""The cost per element, in additions, of an unknown op: as high as a matmul's, to be safe."""
_CHEAP = ("expand", "logical", "select")


def shape(tensor: torch.Tensor) -> list[Any]:
    return [_torch.expression(side) for side in tensor.shape]


def elements(tensor: torch.Tensor, times: int = 1) -> Any:
    return _product(*shape(tensor), times)


@lru_cache(maxsize=4096, typed=True)
def _product(*sizes: Any) -> Any:
    """Multiplies sizes, with a cache: SymPy is slow, and a graph has few distinct sizes."""
    return math.prod(sizes)


@lru_cache(maxsize=4096, typed=True)
def _sum(*sizes: Any) -> Any:
    return sum(sizes)


def dense_bytes(tensor: Any) -> Any:
    if not isinstance(tensor, torch.Tensor):
        return 0
    if (sparse := vars(tensor).get(_SPARSE_BYTES)) is not None:
        return sparse
    return elements(tensor, tensor.element_size())


def note_sparse_sizes(graph: Graph) -> None:
    """Records a bound on each sparse result's bytes, since a fake sparse tensor has no `nnz`."""
    for node in _nodes.calls(graph):
        for result in tensors(_nodes.value(node)):
            if result.layout != torch.strided and _SPARSE_BYTES not in vars(result):
                vars(result)[_SPARSE_BYTES] = _sparse_bytes(node, result)


def _sparse_bytes(node: Node, result: torch.Tensor) -> Any:
    name, given = _nodes.name(node.target), operands(node)
    if "embedding" in name:  # a row for each index
        rows = largest(*(elements(t) for t in given if not t.is_floating_point()))
        return rows * (shape(result)[-1] * result.element_size() + _INDEX)
    if "to_sparse" in name:
        return elements(result) * (result.element_size() + result.dim() * _INDEX)
    return sum(map(dense_bytes, given))


def storage_bytes(tensor: Any) -> Any:
    """Returns the bytes that the allocator hands out for a tensor with these sizes and strides."""
    if not isinstance(tensor, torch.Tensor):
        return 0
    size = dense_bytes(tensor)
    if isinstance(size, int) and size and tensor.layout == torch.strided:
        size = largest(size, span_bytes(tensor))
    return rounded(size, tensor.device)


def span_bytes(tensor: torch.Tensor) -> Any:
    """Returns the bytes from a tensor's first element to its last, gaps included."""
    strides = map(_torch.expression, tensor.stride())
    last = sum((n - 1) * step for n, step in zip(shape(tensor), strides, strict=True))
    return (last + 1) * tensor.element_size()


def copy_bytes(tensor: torch.Tensor) -> Any:
    return rounded(dense_bytes(tensor), tensor.device)


@lru_cache(maxsize=4096, typed=True)
def rounded(size: Any, device: torch.device) -> Any:
    is_cuda = device.type == "cuda"
    return (size + _CUDA_BLOCK - 1) // _CUDA_BLOCK * _CUDA_BLOCK if is_cuda else size


def result_bytes(node: Node) -> Any:
    return sum(map(storage_bytes, tensors(_nodes.value(node))))


def inherited_bytes(node: Node) -> Any:
    """Returns the bytes of the first operand's whole storage, which `copy` and scatters clone."""
    if _nodes.name(node.target) not in _CLONE_THEIR_BASE:
        return 0
    base = operands(node)[0]
    return _torch.expression(base.untyped_storage().nbytes()) if base.layout == torch.strided else 0


def same_strides(one: torch.Tensor, other: torch.Tensor) -> bool:
    sides = zip(one.shape, one.stride(), other.stride(), strict=False)
    return all(_torch.surely(n == 1) or _torch.surely(a == b) for n, a, b in sides)


@lru_cache(maxsize=4096, typed=True)
def largest(*sizes: Any) -> Any:
    return max(sizes) if all(isinstance(size, int) for size in sizes) else sympy.Max(*sizes)


def with_sizes(size: Any, values: Mapping[str, Any]) -> Any:
    """Returns an expression with each of its symbols replaced by the value under its name."""
    size = sympy.sympify(size)
    return size.xreplace({each: sympy.sympify(values[each.name]) for each in size.free_symbols})


def tensors(nest: Any) -> list[torch.Tensor]:
    if isinstance(nest, tuple | list):
        return [tensor for item in nest for tensor in tensors(item)]
    return [nest] if isinstance(nest, torch.Tensor) else []


def operands(node: Node) -> list[torch.Tensor]:
    return tensors([_nodes.value(arg) for arg in node.all_input_nodes])


def flops(node: Node) -> Any:
    """Returns the FLOPs of matrix products, convolutions and fused attention."""
    if program := program_of(node) or scan_usage(node):
        return program.flops
    name = _nodes.name(node.target)
    if name == "aten._grouped_mm" or name in LOOPED_PRODUCTS:
        left, right = map(shape, operands(node)[:2])
        return 2 * LOOPED_PRODUCTS.get(name, 1) * math.prod(left) * right[-1]
    if name not in _PRODUCTS and "convolution" not in name and "attention" not in name:
        return sum(flops(inner) for inner in _nodes.inner_nodes(node))
    args: Any = map_arg(node.args, _nodes.value)
    if name in _PRODUCTS:
        left, right = args[_PRODUCTS[name] :][:2]
        return elements(left, 2) * shape(right)[-1]
    if name == "aten.convolution":
        return _convolution(args[0], args[1], _nodes.value(node), transposed=args[6])
    if name == "aten.convolution_backward":
        return sum(args[10][:2]) * _convolution(args[1], args[2], args[0], transposed=args[7])
    if name.startswith(("aten._scaled_dot_product", "flex_attention")):
        is_backward = name.endswith("backward")
        query, key, value = map(shape, args[is_backward and name.startswith("aten") :][:3])
        scores = math.prod(query[:-1]) * key[-2]
        widths = 3 * query[-1] + 2 * value[-1] if is_backward else query[-1] + value[-1]
        return 2 * scores * widths
    return 0


def _convolution(image: Any, weight: Any, result: Any, transposed: bool) -> Any:
    batch, _, *pixels = shape(image if transposed else result)
    return 2 * batch * math.prod(pixels) * elements(weight)


def scalar_ops(node: Node) -> Any:
    if program := program_of(node):
        return program.scalar_ops
    name = _nodes.name(node.target)
    results = tensors(_nodes.value(node))
    if inner := _nodes.inner_nodes(node):
        return sum(scalar_ops(call) for call in inner if not _nodes.is_view(call))
    if not results or name in _PRODUCTS or "convolution" in name or _nodes.is_getitem(node):
        return 0
    touched = results if _picks_elements(name) else [*results, *operands(node)]
    most = largest(*map(elements, touched))
    launch = launch_of(node)
    if name in LOOPED_PRODUCTS:
        return 0
    if _nodes.is_opaque(node) or (launch and launch.multiplies):
        return _OPAQUE * most
    if _nodes.is_random(node) or "rand" in name:
        return (200 if results[0].is_cpu else 40) * most
    costly = any(word in name for word in _COSTLY) and not any(word in name for word in _CHEAP)
    return (20 if costly or launch else 4 if "norm" in name or "pool" in name else 1) * most


def traffic(node: Node) -> Any:
    if program := program_of(node) or scan_usage(node):
        return program.traffic
    if _nodes.is_size_query(node):
        return 0
    results = tensors(_nodes.value(node))
    read = results if _picks_elements(_nodes.name(node.target)) else operands(node)
    return _sum(*map(dense_bytes, [*results, *read]))


def _picks_elements(name: str) -> bool:
    return name in ("aten.embedding", "aten.index", "aten.index_select", "aten.gather")


def is_product(node: Node) -> bool:
    return _nodes.name(node.target) in _PRODUCTS
