"""The equivalent joint graphs that one partition call chooses from."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count, islice

from torch.fx import GraphModule

from tightfit._spec.model import RematSpec
from tightfit_graph import Card, Problem, Schedule, emit, extract, tiled, without_square_masks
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
        spec: RematSpec,
        *,
        may_tile: bool,
        may_wait: bool,
        card: Card | None = None,
    ) -> None:
        self.compiler, self.outputs, self.static = compiler, num_fwd_outputs, static_inputs
        self.card = card
        """The one that the graph is planned for, if it is not here. No compiler can be asked."""
        self._run_once = [
            name.replace("::", ".").removesuffix(".default") for name in spec.run_once
        ]
        if may_tile:
            without_square_masks(joint, may_wait=may_wait)
        self.traced = self._extracted(joint)
        self._refusals: list[str] = []
        self._built = [self.traced]
        rewrites = partial(
            tiled,
            joint,
            num_fwd_outputs=num_fwd_outputs,
            fusion=compiler.fusion,
            heads=spec.split_loss,
            may_wait=may_wait,
            on_refusal=self._refusals.append,
        )
        self._rewrites: Callable[[], Iterable[GraphModule]] = rewrites if may_tile else tuple
        self._rest: Iterator[GraphModule] | None = None

    def __iter__(self) -> Iterator[JointVariant]:
        for index in count():
            if index == len(self._built) and not self._build_next():
                return
            yield self._built[index]

    def why_whole(self) -> list[str]:
        """For each region that was tried and cannot be tiled. It may build the first rewrite."""
        list(islice(self, 2))
        return list(dict.fromkeys(self._refusals))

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

    def _build_next(self) -> bool:
        """False if there is none. A generator that has raised would say so too, and is not kept."""
        rest = self._rest or islice(self._rewrites(), len(self._built) - 1, None)
        self._rest = None
        if (joint := next(rest, None)) is not None:
            self._built.append(self._extracted(joint))
        self._rest = rest
        return joint is not None

    def _extracted(self, joint: GraphModule) -> JointVariant:
        problem = extract(
            joint,
            num_fwd_outputs=self.outputs,
            static_inputs=self.static,
            fusion=self.compiler.fusion,
            run_once=self._run_once,
            card=self.card,
        )
        return JointVariant(joint, problem)
