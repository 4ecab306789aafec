"""The equivalent joint graphs that one partition call chooses from."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

from torch.fx import GraphModule

from tightfit_graph import Problem, Schedule, emit, extract, split_loss
from tightfit_regional import Compiler


@dataclass(frozen=True)
class Form:
    joint: GraphModule
    problem: Problem


class Forms:
    """The traced graph, simplified in place, and then its rewrites, each built when first read."""

    def __init__(
        self,
        joint: GraphModule,
        compiler: Compiler,
        num_fwd_outputs: int,
        static_inputs: Collection[int],
        may_split: bool,
    ) -> None:
        self._compiler, self._outputs, self._static = compiler, num_fwd_outputs, static_inputs
        self.traced = self._form(joint)
        self._built = [self.traced]
        self._rest = iter(split_loss(joint, num_fwd_outputs=num_fwd_outputs) if may_split else ())

    def __iter__(self) -> Iterator[Form]:
        for index in count():
            if index == len(self._built):
                if (joint := next(self._rest, None)) is None:
                    return
                self._built.append(self._form(joint))
            yield self._built[index]

    def graphs(
        self, form: Form, schedule: Schedule, graph_safe_rng: bool
    ) -> tuple[GraphModule, GraphModule]:
        return emit(
            form.joint,
            form.problem,
            schedule,
            num_fwd_outputs=self._outputs,
            static_inputs=self._static,
            graph_safe_rng=graph_safe_rng,
        )

    def timeline(
        self, graphs: tuple[GraphModule, GraphModule], sizes: Mapping[str, int], workspace: Any
    ) -> Sequence[tuple[str, int]] | None:
        return self._compiler.timeline(
            *graphs, num_fwd_outputs=self._outputs, sizes=sizes, workspace=workspace
        )

    def _form(self, joint: GraphModule) -> Form:
        problem = extract(
            joint,
            num_fwd_outputs=self._outputs,
            static_inputs=self._static,
            fusion=self._compiler.fusion,
        )
        return Form(joint, problem)
