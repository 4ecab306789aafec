"""The equivalent joint graphs that one partition call chooses from."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count, islice

from torch.fx import GraphModule

from tightfit_graph import (
    Problem,
    Schedule,
    emit,
    extract,
    tile_gathered_heads,
    tiled,
    without_square_masks,
)
from tightfit_partition import _torch
from tightfit_partition._settings import Settings
from tightfit_remat import Peak


@dataclass(frozen=True)
class JointVariant:
    joint: GraphModule
    problem: Problem


def split_head_gathers(graph: GraphModule, settings: Settings, outputs: int) -> list[str]:
    """Tiles the loss heads that gather their logits, in place. Returns why any stays whole."""
    refusals: list[str] = []
    if settings.tile and settings.split_loss and isinstance(settings.policy, Peak):
        env = _torch.shape_env(graph)
        tile_gathered_heads(
            graph,
            num_fwd_outputs=outputs,
            fusion=settings.compiler.fusion,
            unguarded=_torch.declared_symbols(env) if env else (),
            on_refusal=refusals.append,
        )
    return refusals


class JointVariants:
    """The traced graph, simplified in place, and then its rewrites, each built when first read."""

    def __init__(
        self, joint: GraphModule, settings: Settings, outputs: int, static: Collection[int]
    ) -> None:
        self.settings, self.outputs, self.static = settings, outputs, static
        may_tile = settings.tile and isinstance(settings.policy, Peak)
        may_wait = settings.arena is None  # A recording cannot wait for a value from the device.
        if may_tile:
            without_square_masks(joint, may_wait=may_wait)
        self._refusals = split_head_gathers(joint, settings, outputs)
        self.traced = self._extracted(joint)
        self.is_captured = not may_wait and self.traced.problem.device == "cuda"
        """True if it will run in a CUDA graph, where random ops need their graph-safe form."""
        self._built = [self.traced]
        rewrites = partial(
            tiled,
            joint,
            num_fwd_outputs=outputs,
            fusion=settings.compiler.fusion,
            heads=settings.split_loss,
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
        """Returns why each tile region that was tried stays whole. It may build a rewrite."""
        list(islice(self, 2))
        return self.refusals

    @property
    def refusals(self) -> list[str]:
        """Why each tile region that has been tried so far stays whole."""
        return list(dict.fromkeys(self._refusals))

    def graphs(
        self, variant: JointVariant, schedule: Schedule, is_repeatable: bool = False
    ) -> tuple[GraphModule, GraphModule]:
        """Returns the forward and the backward graph that run a schedule."""
        return emit(
            variant.joint,
            variant.problem,
            schedule,
            num_fwd_outputs=self.outputs,
            static_inputs=self.static,
            graph_safe_rng=self.is_captured,
            repeatable=is_repeatable,
        )

    def _build_next(self) -> bool:
        """Builds the next rewrite, and returns False if there is none."""
        # A generator that has raised looks exhausted, so it is kept only after a success.
        rest = self._rest or islice(self._rewrites(), len(self._built) - 1, None)
        self._rest = None
        if (joint := next(rest, None)) is not None:
            self._built.append(self._extracted(joint))
        self._rest = rest
        return joint is not None

    def _extracted(self, joint: GraphModule) -> JointVariant:
        names = self.settings.run_once
        problem = extract(
            joint,
            num_fwd_outputs=self.outputs,
            static_inputs=self.static,
            fusion=self.settings.compiler.fusion,
            run_once=[name.replace("::", ".").removesuffix(".default") for name in names],
            card=self.settings.card,
        )
        return JointVariant(joint, problem)
