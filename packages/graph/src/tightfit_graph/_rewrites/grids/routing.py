"""Moves the ops that combine experts' results into the order in which the experts made them.

A mixture sorts its rows by expert, puts the results back in the tokens' order, and sums each
token's weighted rows. Done in sorted order, with the sum as an add into each token's row, all of
that can run on one expert's rows at a time.
"""

from collections.abc import Iterable
from functools import cache
from typing import Any

from torch.fx import Node, map_arg

from tightfit_graph import _torch
from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._rewrites.regions import row_ops as ops
from tightfit_graph._rewrites.regions.row_ops import is_one, kind_of, shape, short_name
from tightfit_graph._rewrites.writer import Trial, aten, same_shape


def combine_in_sorted_order(trial: Trial, readers: Iterable[Node]) -> None:
    """Rewrites the sums that follow each of `readers` that undoes a sort, and their gradients."""
    for reader in readers:
        if (moved := _permutation(reader)) and not moved[2]:
            _Sorter(trial, moved[1]).rewrite(reader)


def _permutation(node: Node) -> tuple[Node, Node, bool] | None:
    """If an op permutes rows by a sort's order, returns the rows, the order, and if it sorts."""
    name = short_name(node)
    if name not in ("index", "index_select", "index_put", "index_copy") or len(shape(node)) != 2:
        return None
    given = _torch.arguments(node)
    indices = given.get("indices") or [given["index"]]
    rows = given.get("values") or given.get("source") or given["self"]
    if given.get("dim") or len(indices) != 1 or not same_shape(shape(rows), shape(node)):
        return None
    if given.get("accumulate") and not ops.is_zeros(given["self"]):
        return None
    order, is_gather = _inverted(indices[0]) or indices[0], rows is given["self"]
    if not _is_order(order) or not same_shape(shape(order), shape(node)[:1]):
        return None
    return rows, order, is_gather == (order is indices[0])


def _is_order(node: Node) -> bool:
    """True for the positions that sort a vector, each of which therefore comes once."""
    is_second = _nodes.is_getitem(node) and node.args[1] == 1 and len(shape(node)) == 1
    return bool(is_second) and short_name(node.all_input_nodes[0]) == "sort"


def _inverted(node: Node) -> Node | None:
    """Returns the order of which the node is the inverse, if any."""
    if _is_order(node):
        given = _torch.arguments(node.all_input_nodes[0])
        return given["self"] if _is_order(given["self"]) and not given["descending"] else None
    if node.target is not aten.index_put.default:
        return None
    given = _torch.arguments(node)
    (order, *more), counting = given["indices"], given["values"]
    if short_name(counting) not in ("arange", "iota") or more or given["accumulate"]:
        return None
    counts = _torch.arguments(counting)
    return order if (counts.get("start", 0), counts.get("step", 1)) == (0, 1) else None


class _Sorter:
    def __init__(self, trial: Trial, order: Node) -> None:
        self._trial, self._write, self._order = trial, trial.write, order
        (self._count,) = shape(order)
        self._sorted, self._tokens = cache(self._find_sorted), cache(self._find_tokens)

    def rewrite(self, unsorted: Node) -> None:
        def followers(node: Node) -> Iterable[Node]:
            return filter(self._is_row_wise, node.users)

        near = _nodes.reachable([unsorted], followers)
        sums = {user for node in near for user in node.users if short_name(user) == "sum"}
        orders = [self._order, *(x for x in _nodes.calls(unsorted.graph) if self._inverts(x))]
        sorts = {user for order in orders for user in order.users if self._sorts_wide_rows(user)}
        for node in sorted(sums | sorts):
            self._write.like(node, before=node)
            if new := self._sum(node) if node in sums else self._sorted(_permutation(node)[0]):  # type: ignore[index]
                self._trial.swap(node, new)

    def _inverts(self, node: Node) -> bool:
        return _inverted(node) is self._order

    def _sorts_wide_rows(self, node: Node) -> bool:
        moved = _permutation(node)
        return bool(moved and moved[1:] == (self._order, True) and self._is_row_wise(moved[0]))

    def _has_rows(self, node: Node) -> bool:
        """True for a matrix with a row for each choice of expert, or one such for each token."""
        sides = shape(node)
        rows = sides[0] * sides[1] if len(sides) == 3 else sides[0] if len(sides) == 2 else 0
        return _torch.surely(rows == self._count)

    def _is_row_wise(self, node: Node) -> bool:
        if kind_of(node) not in ("map", "reshape") or not self._has_rows(node):
            return False
        if kind_of(node) == "map":
            return short_name(node) == "expand" or all(map(_nodes.is_tensor, node.all_input_nodes))
        source = node.all_input_nodes[0]
        return self._has_rows(source) and same_shape(shape(source)[-1:], shape(node)[-1:])

    def _sum(self, node: Node) -> Node | None:
        write, source = self._write, node.all_input_nodes[0]
        along, (*rows, width) = ops.dims(node), shape(source)
        if along == {-1}:
            sums = write(node.target, self._sorted(source), [1], True, **node.kwargs)
            made = write(
                aten.index_put.default, write.full(shape(sums), 0, sums), [self._order], sums
            )
        elif along == {-2} and len(rows) == 2:
            terms = write.cast(self._sorted(source), _nodes.value(node).dtype)
            zeros = write.full([rows[0], width], 0, node)
            made = write(aten.index_put.default, zeros, [self._tokens(rows[1])], terms, True)
        else:
            return None
        is_plain = _torch.surely_contiguous(_nodes.value(node))
        return write.reshape(made, shape(node)) if is_plain else None

    def _find_tokens(self, choices: Any) -> Node:
        """Returns the token of each sorted row."""
        return self._write(aten.div.Tensor_mode, self._order, choices, rounding_mode="floor")

    def _find_sorted(self, node: Node) -> Node:
        """Returns a value's rows in sorted order, as a matrix."""
        write, sides = self._write, shape(node)
        if (moved := _permutation(node)) and moved[1:] == (self._order, False):
            return moved[0]
        if is_one(sides[-1]) or not self._is_row_wise(node):
            matrix = write.reshape(node, [self._count, sides[-1]])
            return write(aten.index.Tensor, matrix, [self._order])
        if kind_of(node) == "reshape":
            return self._sorted(node.all_input_nodes[0])
        if short_name(node) == "expand":
            source = self._operand(node.all_input_nodes[0], sides)
            return write(aten.expand.default, source, [self._count, sides[-1]])
        args, kwargs = map_arg((node.args, node.kwargs), lambda x: self._operand(x, sides))
        return write(node.target, *args, **kwargs)

    def _operand(self, node: Node, sides: list[Any]) -> Node:
        """Returns an operand, which is broadcast against `sides`, for the sorted rows."""
        write, own = self._write, shape(node)
        *rows, width = [1] * (len(sides) - len(own)) + own
        if all(map(is_one, rows)):
            return write.reshape(node, [width]) if own else node
        if same_shape(rows, sides[:-1]):
            return self._sorted(node)
        if is_one(rows[0]):
            choices = write(aten.remainder.Scalar, self._order, sides[1])
            return write(aten.index.Tensor, write.reshape(node, [sides[1], width]), [choices])
        matrix = write.reshape(node, [rows[0], width])
        return write(aten.index.Tensor, matrix, [self._tokens(sides[1])])
