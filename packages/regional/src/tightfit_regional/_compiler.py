"""The base class of all compilers. Its defaults suit a compiler that runs ATen kernels."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

import torch
from torch.fx import GraphModule, Node

Boxed = Callable[[list[Any]], Sequence[Any]]
"""A compiled graph, which takes its inputs as a list and empties that to free them early."""

Role = Literal["forward", "backward", "inference"]

Fusion = Literal["inline", "loop"]
"""How a node fuses. `inline` needs no buffer unless another kernel reads it; `loop` needs one."""

Workspace = Callable[[Node, Sequence[Any], Mapping[str, Any]], int]
"""The scratch bytes of one library call, given its node and its arguments as fake tensors."""

UNREAD = "?"
"""In a timeline, the name of an entry whose memory the compiler could not determine."""
BOUNDARY = "|"
"""In a timeline, the name of the entry for what the forward leaves: outputs and saved tensors."""


class Compiler(ABC):
    """Turns FX graphs into callables. An instance is itself an AOTAutograd `fw_compiler`."""

    def tracing(self) -> AbstractContextManager[object]:
        """Returns the context that AOTAutograd must trace in for this compiler."""
        return nullcontext()

    def decompositions(self) -> Mapping[Any, Callable[..., Any]]:
        """Returns the decompositions to apply while tracing."""
        return {torch.ops.aten.constant_pad_nd.default: _pad_contiguous}

    def prepare(self, joint: GraphModule) -> GraphModule:
        """Runs the passes that must see forward and backward together."""
        return joint

    def fusion(self, joint: GraphModule) -> Mapping[str, Fusion]:
        """Returns the nodes, by name, that share a kernel with their fusible neighbours."""
        return {}

    @property
    def has_timeline(self) -> bool:
        """True if the compiler implements `timeline`. Otherwise a caller can skip that work."""
        return type(self).timeline is not Compiler.timeline

    def timeline(
        self,
        forward: GraphModule,
        backward: GraphModule,
        *,
        num_fwd_outputs: int,
        sizes: Mapping[str, int],
        workspace: Workspace,
    ) -> Sequence[tuple[str, int]] | None:
        """Returns, for each kernel of the step, the name of a node in it and the bytes held.

        None means that the graphs run node by node as written, so a simulation is already exact.
        An entry named `"?"` has unknown memory. The larger of this peak and the simulated one
        then counts. An entry named `"|"` ends the forward, and lets a chain tell the two apart.
        """
        return None

    @abstractmethod
    def compile(self, graph: GraphModule, inputs: Sequence[Any], role: Role) -> Boxed:
        """Compiles `graph`, which it may change. The result has `_boxed_call` set."""

    def expect_several_plans(self, joint: GraphModule) -> None:  # noqa: B027
        """Notes on a prepared graph that several plans of it may be compiled, which share work."""

    def warm_up(self) -> None:  # noqa: B027
        """Starts slow preparations in the background, for a caller that will `compile` soon."""

    def finish(self) -> None:  # noqa: B027
        """Builds the kernels that would otherwise be built at the first call of a graph."""

    @property
    def status(self) -> str:
        """A few words on what is being compiled now, for a progress line. Empty when idle."""
        return ""

    def check_patterns(self) -> None:  # noqa: B027
        """Raises `SettingsError` if a pattern in the options has matched nothing.

        Call it once every graph of a step is traced, since a pattern may match in any of them.
        """

    def __call__(self, graph: GraphModule, inputs: Sequence[Any]) -> Boxed:
        names = (node.name for node in graph.graph.find_nodes(op="placeholder"))
        is_backward = any(name.startswith("tangents") for name in names)
        return self.compile(graph, inputs, "backward" if is_backward else "forward")


def _pad_contiguous(tensor: torch.Tensor, pads: Sequence[Any], value: float = 0) -> Any:
    """Gives a symbolic pad the strides that are traced for it, even where it turns out to be 0.

    ATen's kernel then keeps the input's strides, and a view that follows would fail.
    """
    if all(isinstance(each, int) for each in pads) or tensor.is_contiguous():
        return NotImplemented
    return torch.constant_pad_nd(tensor.contiguous(), pads, value)
