"""The `eager` compiler: ATen kernels in the graph's order, each value freed after its last use."""

from collections.abc import Sequence
from typing import Any

from torch.fx import GraphModule

from tightfit_regional import _torch
from tightfit_regional._compiler import Boxed, Compiler, Role


class Eager(Compiler):
    def compile(self, graph: GraphModule, inputs: Sequence[Any], role: Role) -> Boxed:
        return _torch.boxed(graph)
