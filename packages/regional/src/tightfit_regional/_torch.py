"""Every private torch name that this package uses."""

from collections.abc import Sequence
from typing import Any

from torch.fx import GraphModule
from torch.fx.graph import _BoxedCodeGen

from tightfit_regional._compiler import Boxed


def boxed(graph: GraphModule) -> Boxed:
    """`graph` as Python code that takes one list and empties it."""
    graph.graph.set_codegen(_BoxedCodeGen())
    graph.recompile()

    def run(inputs: list[Any]) -> Sequence[Any]:
        outputs: Sequence[Any] = graph.forward(inputs)
        return outputs

    run._boxed_call = True  # type: ignore[attr-defined]
    return run
