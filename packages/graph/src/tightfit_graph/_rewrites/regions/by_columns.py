"""Makes the gradient of a head's 16-bit weight in a loop over columns of the logits.

A loop over rows must sum that gradient in float32, or hold the whole gradient of the logits. A tile
of columns has all the rows, so one matmul finishes its part of the gradient. It is computed from
the head's input and a few numbers for each row, which the loop over rows provides.
"""

import math
from typing import Any

import torch
from torch.fx import Node, map_arg

from tightfit_graph import _torch
from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._rewrites.regions import row_ops as ops
from tightfit_graph._rewrites.regions.body import summed_in
from tightfit_graph._rewrites.regions.loop import Looper, finished
from tightfit_graph._rewrites.regions.region import Region
from tightfit_graph._rewrites.regions.row_ops import kind_of, shape, short_name, traced
from tightfit_graph._rewrites.regions.sizing import LEAST_BYTES
from tightfit_graph._rewrites.writer import UnsuitableError, Writer, aten, move_before


def has_short_weight(root: Node) -> bool:
    """True if a head's weight is stored in 16 bits. Under autocast its gradient has 32 anyway."""
    weight = _nodes.base_of(root.all_input_nodes[-1])
    return weight.op == "placeholder" and summed_in(weight) != _nodes.value(weight).dtype


def loop_over_columns(head: Region, looper: Looper) -> None:
    """Replaces each large gradient of a weight. The caller must then find the region again."""
    rows, narrow = traced(head.rows), traced(shape(head.root.args[-2])[-1])
    tile = max(narrow, LEAST_BYTES // (max(rows, 1) * _nodes.value(head.root).element_size()), 2)
    products = [x for x in head.ends if _is_gradient(head, x) and _is_large(x, rows * narrow, tile)]
    if not products:
        raise UnsuitableError("it has no large gradient of a weight")
    for product in products:
        outer = Writer(product.graph)
        outer.like(product)
        made = _Columns(head, outer, tile).call(product, looper)
        move_before(min(product.users), outer.added, [product])
        product.replace_all_uses_with(made)


def _is_gradient(head: Region, end: Node) -> bool:
    """True for a plain matmul of the logits' gradient, transposed, and a narrow value."""
    left, *others = end.all_input_nodes
    is_turned = left in head.frames and head.frames[left].axis == -2
    return short_name(end) == "mm" and is_turned and head.frames.keys().isdisjoint(others)


def _is_large(gradient: Node, elements: int, tile: int) -> bool:
    columns, narrow = map(traced, shape(gradient))
    return columns >= 2 * tile and columns * narrow > elements


class _Columns:
    """The loop's body. Each wide value has its own shape there, but only a tile of its columns."""

    def __init__(self, head: Region, outer: Writer, tile: int) -> None:
        self._head, self._outer, self._tile = head, outer, tile
        self._write = outer.of_body()
        self._entries, self._wholes, self._pieces = (dict[Node, Node]() for _ in range(3))

    def call(self, product: Node, looper: Looper) -> Node:
        """Adds the loop, and returns its result."""
        wide, narrow = product.all_input_nodes
        for node in sorted(_nodes.reachable([wide], self._wide_operands)):
            self._write.like(node)
            self._pieces[node] = self._piece(node)
        piece = self._write(aten.mm.default, self._pieces[wide], self._whole(narrow))
        given = self._entries | self._wholes
        if written := [node for node in given if looper.is_changing(node)]:
            raise UnsuitableError("is written in place", written[0])
        module, symbols = finished(self._write, list(given.values()), [piece])
        settings = {"tile": self._tile, "masks": 0, "entries": len(self._entries), "totals": 0}
        settings |= {"dtypes": [_nodes.value(product).dtype]}  # type: ignore[dict-item]
        program = looper.program(module, settings, shape(product)[0], [*self._entries.values()])
        return self._outer.program(program, list(given), [*shape(product), *symbols])[0]

    def _is_wide(self, node: Node) -> bool:
        return node in self._head.frames and self._head.frames[node].axis is not None

    def _wide_operands(self, node: Node) -> list[Node]:
        return list(filter(self._is_wide, node.all_input_nodes))

    def _piece(self, node: Node) -> Node:
        write, kind, axis = self._write, kind_of(node), self._axis(node)
        sides, first = self._sides(node, axis), node.all_input_nodes[0]
        if kind == "product" and len(sides) == 2:
            *bias, left, weight = node.all_input_nodes
            biases = (self._operand(each, axis) for each in bias)
            return write(node.target, *biases, self._whole(left), self._cut(weight, axis))
        if kind == "reshape":
            return write.reshape(self._operand(first, axis), sides)
        if short_name(node) == "expand":
            return write(aten.expand.default, self._operand(first, axis), sides)
        if kind == "along":
            return self._along(node, axis)
        is_of_rows = kind in ("slice", "unslice") and ops.dims(node) != {axis}
        if not (is_of_rows or kind in ("map", "permute")):
            raise UnsuitableError("cannot run on some of the columns", node)
        args, kwargs = map_arg((node.args, node.kwargs), lambda x: self._operand(x, axis))
        if short_name(node) == "slice_backward":
            return write(node.target, args[0], sides, *args[2:], **kwargs)
        return write(node.target, *args, **kwargs)

    def _along(self, node: Node, axis: int) -> Node:
        """Spells out a scatter, a softmax or its backward. Their sums come from the outer graph."""
        write, outer, name = self._write, self._outer, short_name(node)
        if name.startswith("scatter"):
            return self._scattered(node, axis)
        operands, dtype = node.all_input_nodes, summed_in(node)
        first, *others = (outer.cast(each, dtype) for each in operands)
        own, *results = (write.cast(self._operand(each, axis), dtype) for each in operands)
        if name in ("_log_softmax", "_softmax"):
            most = outer(aten.amax.default, first, [axis], True)
            terms = outer(aten.exp.default, outer(aten.sub.Tensor, first, most))
            log_total = outer(aten.log.default, outer(aten.sum.dim_IntList, terms, [axis], True))
            made = write(aten.sub.Tensor, own, self._whole(most))
            made = write(aten.sub.Tensor, made, self._whole(log_total))
            made = write(aten.exp.default, made) if name == "_softmax" else made
        elif name == "_log_softmax_backward_data":
            total = self._whole(outer(aten.sum.dim_IntList, first, [axis], True))
            shares = write(aten.mul.Tensor, write(aten.exp.default, *results), total)
            made = write(aten.sub.Tensor, own, shares)
        else:
            terms = outer(aten.mul.Tensor, first, *others)
            total = self._whole(outer(aten.sum.dim_IntList, terms, [axis], True))
            made = write(aten.mul.Tensor, *results, write(aten.sub.Tensor, own, total))
        return write.cast(made, _nodes.value(node).dtype)

    def _scattered(self, node: Node, axis: int) -> Node:
        """Returns the tile of a scatter that has one index for each row."""
        write, given = self._write, _torch.arguments(node)
        if given.get("reduce"):
            raise UnsuitableError("cannot run on some of the columns", node)
        kind = {"dtype": torch.int64, "device": _nodes.value(node).device, "requires_grad": False}
        columns = self._outer(_torch.iota, shape(node)[axis], start=0, step=1, **kind)
        columns = write.reshape(self._cut(columns, -1), [self._tile, *[1] * (-axis - 1)])
        base = self._operand(given["self"], axis)
        new = self._whole(given["src"]) if "src" in given else write.full([], given["value"], node)
        new = write(aten.add.Tensor, base, new) if short_name(node) == "scatter_add" else new
        is_chosen = write(aten.eq.Tensor, columns, self._whole(given["index"]))
        return write(aten.where.self, is_chosen, new, base)

    def _operand(self, node: Node, axis: int) -> Any:
        value = _nodes.value(node)
        if node in self._pieces or isinstance(value, int | torch.SymInt):
            return self._pieces.get(node, value)
        if not isinstance(value, torch.Tensor):
            raise UnsuitableError("is a number that is known only when the step runs", node)
        if value.dim() < -axis or ops.is_one(value.size(axis)):
            return self._whole(node)
        if ops.is_constant(node):
            return self._write.full(self._sides(node, axis), ops.fill(node), node)
        return self._cut(node, axis)

    def _cut(self, node: Node, axis: int) -> Node:
        """Returns a tile of a tensor from outside, such as a weight, a bias or soft labels."""
        sides = shape(node)
        if not ops.is_one(math.prod(sides[len(sides) + axis + 1 :])):
            raise UnsuitableError("does not have its columns last", node)
        rows = math.prod(sides[:axis])
        matrix = self._outer.reshape(node, [rows, sides[axis]])
        entry = self._outer(aten.permute.default, matrix, [1, 0])
        with _torch.faking((value := _nodes.value(node)).fake_mode):
            self._entries[entry] = self._write.given(value.new_empty([self._tile, rows]))
        turned = self._write(aten.permute.default, self._entries[entry], [1, 0])
        return self._write.reshape(turned, self._sides(node, axis))

    def _whole(self, node: Node) -> Node:
        if self._is_wide(node):
            raise UnsuitableError("is needed whole", node)
        if node not in self._wholes:
            self._wholes[node] = self._write.given_like(node)
        return self._wholes[node]

    def _axis(self, node: Node) -> int:
        axis = self._head.frames[node].axis
        assert axis is not None
        return axis

    def _sides(self, node: Node, axis: int) -> list[Any]:
        sides = shape(node)
        sides[axis] = self._tile
        return sides
