"""The runtime stage of one backend."""

from collections.abc import Sequence
from typing import Any

from torch.fx import GraphModule

from tightfit._spec import PipelineSpec


class Runtime:
    def __init__(self, spec: PipelineSpec) -> None:
        self.replays = 0

    def wrap(self, compiled: Any, graph: GraphModule, inputs: Sequence[Any], role: str) -> Any:
        return compiled

    def allowance(self, budget: int) -> int:
        """The bytes that plans may use, so that the runtime's own memory still fits."""
        return budget
