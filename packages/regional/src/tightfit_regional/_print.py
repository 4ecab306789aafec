"""The `print` compiler: shows each graph as Python, then runs it on ATen kernels."""

from collections.abc import Sequence
from typing import Any

from torch.fx import GraphModule

from tightfit_regional import _torch
from tightfit_regional._compiler import Boxed, Compiler, Role


class Print(Compiler):
    def compile(self, graph: GraphModule, inputs: Sequence[Any], role: Role) -> Boxed:
        code = graph.print_readable(print_output=False, include_stride=True)
        print(f"# {role} graph\n{code}")
        return _torch.boxed(graph)
