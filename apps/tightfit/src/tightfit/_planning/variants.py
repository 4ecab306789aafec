"""The equivalent joint graphs that one partition call chooses from."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import count, islice

from torch.fx import GraphModule

from tightfit_graph import Problem, Schedule, emit, extract, split_loss
from tightfit_regional import Compiler


@dataclass(frozen=True)
class JointVariant:
    joint: GraphModule
    problem: Problem


class JointVariants:
    """The traced graph, simplified in place, and then its rewrites, each built when first read."""

    def __init__(
        self,
        joint: GraphModule,
        compiler: Compiler,
        num_fwd_outputs: int,
        static_inputs: Collection[int],
        may_split: bool,
    ) -> None:
        self.compiler, self.outputs, self.static = compiler, num_fwd_outputs, static_inputs
        self.traced = self._extracted(joint)
        self._refusals: list[str] = []
        self._built = [self.traced]
        split = split_loss(joint, num_fwd_outputs=num_fwd_outputs, on_refusal=self._refusals.append)
        self._rest = iter(split if may_split else ())

    def __iter__(self) -> Iterator[JointVariant]:
        for index in count():
            if index == len(self._built):
                if (joint := next(self._rest, None)) is None:
                    return
                self._built.append(self._extracted(joint))
            yield self._built[index]

    def why_whole(self) -> list[str]:
        """For each loss head that cannot be split. It may have to build the first rewrite."""
        list(islice(self, 2))
        return self._refusals

    def graphs(
        self, variant: JointVariant, schedule: Schedule, graph_safe_rng: bool
    ) -> tuple[GraphModule, GraphModule]:
        return emit(
            variant.joint,
            variant.problem,
            schedule,
            num_fwd_outputs=self.outputs,
            static_inputs=self.static,
            graph_safe_rng=graph_safe_rng,
        )

    def _extracted(self, joint: GraphModule) -> JointVariant:
        problem = extract(
            joint,
            num_fwd_outputs=self.outputs,
            static_inputs=self.static,
            fusion=self.compiler.fusion,
        )
        return JointVariant(joint, problem)
