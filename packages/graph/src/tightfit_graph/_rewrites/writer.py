"""Adds nodes to a joint graph, each with its fake value, and puts them in a valid order."""

import copy
import operator
from collections.abc import Collection, Iterable, Sequence
from typing import Any, Self

import torch
from torch.fx import Graph, Node, map_arg

from tightfit_graph import _torch
from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._fx.programs import PROGRAM, Program

aten = torch.ops.aten

MOVABLE = "tightfit_movable"
"""The key in `Node.meta` for a draw of our own, which need not keep its place among the others."""
_INHERITED = (
    *("stack_trace", "nn_module_stack", "fwd_nn_module_stack", "source_fn_stack", "custom"),
    *("partitioner_tag", "recompute", "ac_graph_id"),
)


class UnsuitableError(Exception):
    """A rewrite does not apply to this graph. With a `node`, the message starts with its name."""

    def __init__(self, reason: str, node: Node | None = None) -> None:
        super().__init__(f"{place_of(node)} {reason}" if node else reason)


def place_of(node: Node) -> str:
    source = _nodes.source_line(node)
    return _nodes.name(node.target) + (f" ({source})" if source else "")


class Writer:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.added: list[Node] = []
        self._before = graph.output_node()
        self._meta: dict[str, Any] = {}
        values = {node: _nodes.value(node) for node in graph.find_nodes(op="placeholder")}
        self._mode = next(v.fake_mode for v in values.values() if hasattr(v, "fake_mode"))
        self._sizes = {
            _torch.expression(value): node
            for node, value in values.items()
            if isinstance(value, torch.SymInt) and not _nodes.is_tangent(node)
        }
        # A compiler that has decomposed the graph's own casts may not know the other form.
        casts = graph.find_nodes(op="call_function", target=_torch.convert_element_type)
        self._is_decomposed = bool(casts)

    def of_body(self) -> "Writer":
        """Returns a writer of a new graph, whose first inputs are this graph's symbolic sizes."""
        inner = self.apart(self._mode)
        for node in self._sizes.values():
            inner.given(_nodes.value(node))
        return inner

    def apart(self, mode: Any) -> "Writer":
        """Returns a writer of a new graph, whose values and sizes belong to another fake mode."""
        inner = copy.copy(self)
        inner.graph, inner.added, inner._mode, inner._sizes = Graph(), [], mode, {}
        inner._before = inner.graph.output(())
        return inner

    def given(self, value: Any) -> Node:
        """Adds a placeholder for `value` at the front of the graph."""
        with self.graph.inserting_before(next(iter(self.graph.nodes))):
            node = self.graph.placeholder(f"given_{len(self.graph.nodes)}")
        node.meta["val"] = value
        if isinstance(value, torch.SymInt):
            self._sizes[_torch.expression(value)] = node
        return node

    def given_like(self, node: Node) -> Node:
        """Adds a placeholder for a tensor with the shape and strides of this one."""
        value = _nodes.value(node)
        with _torch.faking(value.fake_mode):
            return self.given(value.new_empty_strided(value.shape, value.stride()))

    def program(
        self, program: Program, tensors: Sequence[Node], sizes: Sequence[Any]
    ) -> list[Node]:
        """Adds a call of `program`, and returns the nodes of its results."""
        call = self(program.op, program.register(), list(tensors), list(sizes))
        call.meta[PROGRAM] = program
        return self.parts(call)

    def parts(self, call: Node) -> list[Node]:
        return [self(operator.getitem, call, i) for i in range(len(_nodes.value(call)))]

    def undo(self) -> None:
        while self.added:
            self.graph.erase_node(self.added.pop())

    def erase_unread(self, nodes: Iterable[Node]) -> None:
        """Erases the nodes of which only sizes are still read. Those then come from the inputs."""
        for node in sorted((each for each in nodes if not _torch.is_erased(each)), reverse=True):
            if all(map(_nodes.is_size_query, node.users)):
                for query in list(node.users):
                    query.replace_all_uses_with(self.size(_nodes.value(query)))  # type: ignore[arg-type]
                    self.graph.erase_node(query)
                self.graph.erase_node(node)

    def like(self, node: Node, before: Node | None = None, **meta: Any) -> None:
        """Makes later nodes inherit the source location and tags of `node`, and go `before`."""
        self._meta = {key: node.meta[key] for key in _INHERITED if key in node.meta} | meta
        self._before = before or self.graph.output_node()

    def __call__(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        with self.graph.inserting_before(self._before):
            args, kwargs = _torch.tree_map(self._argument, (args, kwargs))
            node = self.graph.call_function(target, args, kwargs)
        args, kwargs = map_arg((node.args, node.kwargs), _nodes.value)
        with _torch.faking(self._mode):
            node.meta = self._meta | {"val": target(*args, **kwargs)}
        self.added.append(node)
        return node

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        if _nodes.value(node).dtype == dtype:
            return node
        if self._is_decomposed:
            return self(_torch.convert_element_type, node, dtype)
        return self(_torch.to_copy, node, dtype=dtype)

    def full(self, shape: Sequence[Any], fill: Any, like: Node) -> Node:
        value = _nodes.value(like)
        return self(aten.full.default, list(shape), fill, dtype=value.dtype, device=value.device)

    def can_make(self, value: Any) -> bool:
        """True if a tensor is contiguous, and its sizes follow from the graph's inputs."""
        sides = (_torch.expression(side) for side in value.shape if not isinstance(side, int))
        is_known = all(side.free_symbols <= self._sizes.keys() for side in sides)
        return is_known and _torch.surely_contiguous(value)

    def reshape(self, node: Node, shape: Sequence[Any]) -> Node:
        value = _nodes.value(node)
        if same_shape(value.shape, shape):
            return node
        if not _torch.surely_contiguous(value):
            node = self(aten.clone.default, node, memory_format=torch.contiguous_format)
        return self(aten.view.default, node, list(shape))

    def size(self, size: Any) -> Node | int:
        """Returns a size computed from the graph's inputs alone, so that any node can use it."""
        if not isinstance(size, torch.SymInt):
            return int(size)
        if not _torch.expression(size).free_symbols <= self._sizes.keys():
            raise UnsuitableError("the data decides one of its sizes")
        first = next(node for node in self.graph.nodes if node.op != "placeholder")
        with self.graph.inserting_before(first):
            return _torch.size_node(self.graph, size, self._sizes)

    def _argument(self, argument: Any) -> Any:
        return self.size(argument) if isinstance(argument, torch.SymInt) else argument


class Trial:
    """A context in which nodes are replaced on trial. An `UnsuitableError` puts them back."""

    def __init__(self, graph: Graph) -> None:
        self.write = Writer(graph)
        self.unread: set[Node] = set()
        """The nodes that the replacements have left without a reader, which are still there."""
        self._swaps: list[tuple[Node, Node, list[Node]]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, *_: object) -> None:
        if kind is None:
            self.write.erase_unread(_nodes.reachable(self.unread, self._dead_operands))
        elif issubclass(kind, UnsuitableError):
            for old, new, users in reversed(self._swaps):
                for user in users:
                    user.replace_input_with(new, old)
            self.write.undo()

    def swap(self, old: Node, new: Node, also: Iterable[Node] = ()) -> None:
        """Gives the readers of `old` to `new`. `also` are dropped with it, whatever they may do."""
        self._swaps.append((old, new, old.replace_all_uses_with(new)))
        self.unread |= {old, *also}
        for node in (pending := [old, *also]):
            dead = self._dead_operands(node) - self.unread
            self.unread |= dead
            pending += dead

    def _dead_operands(self, node: Node) -> set[Node]:
        def is_dead(source: Node) -> bool:
            readers = (user for user in source.users if not _nodes.is_size_query(user))
            may_go = _nodes.is_tensor(source) and source.op == "call_function"
            return may_go and not _nodes.must_run(source) and self.unread.issuperset(readers)

        return set(filter(is_dead, node.all_input_nodes))


def replace_parts(node: Node, parts: Sequence[Node]) -> None:
    """Replaces an op that has several results, and erases it."""
    for user in list(node.users):
        user.replace_all_uses_with(parts[user.args[1]])  # type: ignore[index]
        node.graph.erase_node(user)
    node.graph.erase_node(node)


def same_shape(one: Sequence[Any], other: Sequence[Any]) -> bool:
    pairs = zip(one, other, strict=False)
    return len(one) == len(other) and all(_torch.surely(a == b) for a, b in pairs)


def move_before(reader: Node, nodes: Sequence[Node], replaced: Collection[Node]) -> None:
    """Moves `nodes` and their ancestors before `reader`, the first user of what they replace."""
    late = set(pending := list(nodes))
    for node in pending:
        for source in node.all_input_nodes:
            if source in replaced or source is reader:
                raise UnsuitableError("would be needed to make itself", source)
            if source not in late and source > reader:
                if _nodes.must_run(source) and MOVABLE not in source.meta:
                    raise UnsuitableError(
                        "must keep its place, and would have to run early", source
                    )
                late.add(source)
                pending.append(source)
    for node in sorted(late):
        reader.prepend(node)


def changing(graph: Graph) -> set[Node]:
    """Returns the tensors that are mutated, and their views. Their readers cannot be moved."""
    found = set()
    for written in (each for node in graph.nodes for each in _torch.written(node)):
        while _is_alias(written):
            written = written.all_input_nodes[0]
        found.add(written)
    for node in graph.nodes if found else ():
        if _is_alias(node) and node.all_input_nodes[0] in found:
            found.add(node)
    return found


def _is_alias(node: Node) -> bool:
    return _nodes.is_view(node) or _nodes.is_getitem(node) or bool(_torch.written(node))
