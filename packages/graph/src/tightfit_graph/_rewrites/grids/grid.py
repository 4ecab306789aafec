"""A grid region: the ops that follow some roots, for as long as they can run on tiles."""

import heapq
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

from torch.fx import Node

from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._rewrites.grids.axes import (
    EXPERTS,
    Axes,
    Labels,
    Tiling,
    added_rows,
    tensors_read,
)
from tightfit_graph._rewrites.regions import row_ops as ops
from tightfit_graph._rewrites.regions.row_ops import kind_of, short_name
from tightfit_graph._rewrites.writer import UnsuitableError, place_of
from tightfit_graph._runs.grid import KEYS, ROWS


@dataclass
class Grid:
    axes: Axes
    is_inner: Callable[[Node, Labels], bool]
    """True for a value whose readers may join the region. Any other member is one of its ends."""
    is_large: Callable[[Node, Labels], bool]
    """True for an operand that a tile should compute for itself, if it can, rather than read."""
    members: dict[Node, Tiling] = field(default_factory=dict)
    ends: set[Node] = field(default_factory=set)
    ignored: Collection[Node] = ()
    """The nodes that nothing reads any more."""

    @property
    def root(self) -> Node:
        return min(self.members)

    def labels(self, member: Node) -> Labels:
        return self.members[member][member]

    def grow(self, may_join: Callable[[Node, Tiling], bool]) -> None:
        """Adds each reader of the members that can run on their tiles, and then its readers."""
        pending, seen = sorted(self.members), set(self.members)
        while pending:
            node = heapq.heappop(pending)
            if node not in self.members:
                known = {x: self.labels(x) for x in tensors_read(node) if x in self.members}
                tiling = self._joining(node, known)
                if not (tiling and may_join(node, tiling)):
                    continue
                self.members[node] = tiling
            if not self.is_inner(node, self.labels(node)):
                self.ends.add(node)
                continue
            for user in node.users.keys() - seen - {*self.ignored}:
                seen.add(user)
                heapq.heappush(pending, user)

    def exits(self) -> dict[Node, list[Node]]:
        """Returns each member that is read outside the region, with those readers.

        A view stays outside with its readers, and its base is the exit.
        """
        found: dict[Node, list[Node]] = {}
        for node in sorted(self.members, reverse=True):
            readers = [
                user
                for user in node.users
                if not (_nodes.is_size_query(user) or user in self.ignored)
                and (user not in self.members or (user in found and self._is_view(user)))
            ]
            if readers:
                found[node] = readers
        return {node: found[node] for node in sorted(found) if not self._is_view(node)}

    def tiling(self, node: Node, labels: Labels) -> Tiling | None:
        """Returns how a tile computes a value, or None if it reads a part of the whole value."""
        if node in self.members:
            if labels != self.labels(node) or node in self.ends:
                raise UnsuitableError("is needed in two forms", node)
            return self.members[node]
        is_wanted = self.is_large(node, labels) or ops.is_constant(node)
        if not is_wanted or node.op != "call_function" or _reads_numbers(node):
            return None
        if any(map(self._is_term, node.all_input_nodes)):
            return None
        tiling = self.axes.tiling(node, {node: labels})
        return tiling if tiling and tiling[node] == labels else None

    def operands(self) -> Iterator[tuple[Node, Labels, Tiling | None]]:
        """Yields all else that the members need, and how a tile computes it, if it does."""
        pending = [each for tiling in self.members.values() for each in tiling.items()]
        seen = set()
        for node, labels in pending:
            if node not in self.members and (node, labels) not in seen:
                seen.add((node, labels))
                yield node, labels, (tiling := self.tiling(node, labels))
                pending += (tiling or {}).items()

    def entries(self) -> list[tuple[Node, Labels]]:
        """Returns the values that tiles read, and do not compute."""
        return [(node, labels) for node, labels, tiling in self.operands() if not tiling]

    def why_whole(self, is_large: Callable[[Node, Labels], bool]) -> Iterator[str]:
        """Yields why each large value that the region reads or makes still exists whole."""
        for node, (reader, *_) in self.exits().items():
            while _nodes.is_view(reader) and reader.users:
                reader = next(iter(reader.users))
            if is_large(node, self.labels(node)):
                needs = f"{place_of(reader)} needs all of it at once"
                yield "it is returned" if reader.op == "output" else needs
        for node, labels in self.entries():
            if is_large(node, labels):
                makes = f"{place_of(node)} makes all of it at once"
                yield "it is passed in" if node.op == "placeholder" else makes

    def missing_axes(self, labels: Labels) -> set[str]:
        """Returns the axes that a member with these labels has summed over, apart from the keys."""
        return {*self.axes.sizes} - {KEYS, *"".join(labels)}

    def _is_term(self, node: Node) -> bool:
        """True for a member that is a sum over tiles, of which each tile has only one term."""
        return node in self.members and bool(self.missing_axes(self.labels(node)) - {EXPERTS})

    def _is_view(self, member: Node) -> bool:
        return _nodes.is_view(member) and member.args[0] in self.members

    def _joining(self, node: Node, known: Tiling) -> Tiling | None:
        if not known or not self.ends.isdisjoint(known) or _reads_numbers(node):
            return None
        if any(map(self._is_term, known)):
            is_product = short_name(node) in ("mul", "bmm") and node.args[0] is not node.args[1]
            if len(known) > 1 or not (is_product or linear_operand(node) in known):
                return None
        tiling = self.axes.tiling(node, known)
        return tiling if tiling and tiling[node].count(ROWS) < 2 else None


def linear_operand(node: Node) -> Node | None:
    """Returns the operand of which the op is a linear function, if it only moves, masks or sums."""
    name, read = short_name(node), tensors_read(node)
    if name == "where" and ops.is_zeros(node.args[1]) != ops.is_zeros(node.args[2]):
        return node.args[1 + ops.is_zeros(node.args[1])]  # type: ignore[return-value]
    if name == "masked_fill" and ops.is_zeros(node.args[2]):
        return read[0]
    if is_cast(node) or name == "sum" or kind_of(node) in ("reshape", "permute"):
        return read[0]
    return added_rows(node)


def is_cast(node: Node) -> bool:
    """True for a conversion from one floating-point type to another, on one device."""
    if short_name(node) not in ("_to_copy", "convert_element_type"):
        return False
    old, new = (_nodes.value(each) for each in (node.all_input_nodes[0], node))
    return bool(old.is_floating_point() and new.is_floating_point() and old.device == new.device)


def _reads_numbers(node: Node) -> bool:
    """True if the op computes with a number that is known only when the step runs."""
    if kind_of(node) in ("reshape", "slice", "unslice") or short_name(node) == "expand":
        return False
    given = node.args[1:] if short_name(node) == "full" else node.all_input_nodes
    return any(isinstance(each, Node) and not _nodes.is_tensor(each) for each in given)
