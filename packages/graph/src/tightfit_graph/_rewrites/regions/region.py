"""A tile region: a subgraph in which each row of a result needs only that row of its operands."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from torch.fx import Node

from tightfit_graph import _torch
from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._rewrites.regions import row_ops as ops
from tightfit_graph._rewrites.regions.row_ops import Frame, kind_of, shape
from tightfit_graph._rewrites.writer import same_shape


@dataclass
class Region:
    root: Node
    frames: dict[Node, Frame] = field(default_factory=dict)
    """The values that are made a tile at a time."""
    ends: dict[Node, Node] = field(default_factory=dict)
    """The matmuls and sums that narrow the rows or sum over them, each with its wide operand."""

    @property
    def rows(self) -> Any:
        return math.prod(shape(self.root)[:-1])

    def tile_for(self, tiles: int) -> int:
        """Returns the rows in a tile, if the traced rows are to make this many tiles."""
        return -(-ops.traced(self.rows) // tiles)

    @property
    def members(self) -> list[Node]:
        return sorted(node for node in (*self.frames, *self.ends) if not _torch.is_erased(node))

    @property
    def exits(self) -> list[Node]:
        """The members that are read outside the region."""
        return [node for node in self.members if self.outside_users(node)]

    def outside_users(self, node: Node) -> list[Node]:
        return [
            user
            for user in node.users
            if node in self.ends or not (_nodes.is_size_query(user) or self.reads_tile(user, node))
        ]

    def tiles_read_by(self, user: Node) -> list[Node]:
        return [node for node in user.all_input_nodes if self.reads_tile(user, node)]

    def reads_tile(self, user: Node, node: Node) -> bool:
        if node not in self.frames or (user not in self.frames and user not in self.ends):
            return False
        if self.frames[node].axis is not None:
            return True
        if user in self.ends or kind_of(user) == "product":
            return False
        sides, frame = self.layout(user)
        own = shape(node)
        is_aligned = same_shape([1] * (len(sides) - len(own)) + own, ops.rows_of(sides, frame.axis))
        return frame.cuts == self.frames[node].cuts and (is_aligned or kind_of(user) == "reshape")

    def layout(self, node: Node) -> tuple[list[Any], Frame]:
        """Returns the shape and frame against which a member's operands are broadcast."""
        first: Any = node.args[0]
        if kind_of(node) in ("along", "reduce") and first in self.frames:
            return shape(first), self.frames[first]
        if kind_of(node) == "reduce":
            return shape(first), replace(self.frames[node], axis=max(ops.dims(node)))
        return shape(node), self.frames[node]
