"""Plans a step on tensors that have shapes but no memory. No kernel is built or run."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule

from tightfit import _torch
from tightfit._backend.backend import Backend
from tightfit._backend.recipe import Recipe
from tightfit._backend.stages import StandIns
from tightfit._cli.node import reshard
from tightfit._spec.model import PipelineSpec, SpecError
from tightfit_chain import Decision, Effort, Job, Planner, Situation, Target
from tightfit_graph import Card
from tightfit_measure import Workload, WorkloadError, once_for_each_shape
from tightfit_partition import Analysis, Planned, Request, partition
from tightfit_regional import compiler
from tightfit_remat import BudgetError
from tightfit_report import Report
from tightfit_step import Budget

LARGEST_PROBED = 2**28
"""Ops are measured on dummies only in a graph with no tensor above this many bytes."""
_LARGEST_MODEL = 2**30
"""Nor are they measured if the weights have more bytes. One block may have no large tensor, and
its products may still take a CPU many minutes."""
_STEPS = 3
"""A step of several graphs starts on floor plans, and has its final plans by the third step."""
_UNLIMITED = 2**60


@dataclass(frozen=True)
class Setup:
    spec: PipelineSpec
    optimizer: torch.optim.Optimizer | None = None
    card: Card | None = None
    """The GPU to plan for, if that is not this machine's device."""
    micro_batches: int = 1
    may_move_weights: bool = True


class DryRun:
    """Plans as the spec's compiler would, then passes only shapes through each graph."""

    def __init__(
        self, setup: Setup, partition: Callable[[Analysis, Request], Planned] = partition
    ) -> None:
        self.setup, self.probed = setup, setup.card is None
        stand_ins = StandIns(
            _passing_shapes, self._may_probe, partition, setup.card, setup.may_move_weights
        )
        self.backend = Backend(setup.spec, stand_ins, progress="none")  # The command has its own.
        self.backend.chain.job = self._job = _Job(**vars(self.backend.chain.job))
        self.backend.chain.is_preferred = True
        self.tracker = self.backend.tracker
        if placer := self.backend.offloading.placer:
            placer.job, placer.residence.micro_batches = self._job, setup.micro_batches
        self.tracker.adopt(None, setup.optimizer)
        self._loss: Callable[..., torch.Tensor] | None = None

    def report(self, workload: Workload) -> Report:
        """Runs forwards until the plans stay the same, and reports them."""
        earlier, is_floor = None, self.setup.spec.remat.budget == Budget("min")
        for _ in range(_STEPS):
            self._forward(workload)
            # Later steps of a chain may take up more plans. Its floor is that of the first step.
            plan = None if is_floor else self._job.latest and self._job.latest.decision.plan
            if self.tracker.figures().is_settled and plan == earlier:
                break
            earlier = plan
        report = self.backend.report()
        if not (report.graphs or report.chain):
            raise WorkloadError(
                f"Dynamo compiled no part of {workload.name} that needs a gradient, so there is "
                "nothing to plan. TORCH_LOGS=graph_breaks says why."
            )
        return report

    @property
    def has_offloaded(self) -> bool:
        """True if weights were off the device in the latest forward."""
        placer = self.backend.offloading.placer
        return placer is not None and placer.away.weight > 0

    def record(self, workload: Workload) -> bool:
        """Runs one forward in which a chain has no limit. Returns True if it ran as a chain.

        A refusal is not raised here, since it comes again when the step is planned.
        """
        with self._without_limit(), suppress(BudgetError):
            self._forward(workload)
        return self._job.latest is not None

    def _forward(self, workload: Workload) -> None:
        """Call it under `shapes_only`. It blames the workload if that fails in eager too."""
        if self._loss is None:
            torch.compiler.reset()
            self.probed &= sum(x.nbytes for x in workload.model.parameters()) <= _LARGEST_MODEL
            recipe = Recipe(self.backend.spec, None, {})
            self._loss = recipe.compile(workload.loss_function(), self.backend)
        try:
            workload.forward(self._loss)
        except (BudgetError, SpecError, WorkloadError):
            raise
        except Exception:
            with workload.blamed():
                workload.forward(workload.loss_function())
            raise
        reshard(workload.model)

    @contextmanager
    def _without_limit(self) -> Iterator[None]:
        job, planner = self._job, self._job.planner
        job.planner, job.is_limited, job.latest = _Fastest(), False, None
        job.peers = type(job.peers)()  # Or what an earlier size left spare keeps blocks gathered.
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "This job may hold")
                yield
        finally:
            job.planner, job.is_limited = planner, True

    def _may_probe(self, graph: GraphModule) -> bool:
        examples = (node.meta.get("example_value") for node in graph.graph.nodes)
        sizes = (_bytes(each) for each in examples if isinstance(each, torch.Tensor))
        self.probed &= max(sizes, default=0) <= LARGEST_PROBED
        return self.probed


class _Job(Job):
    """A chain's job whose limit can be lifted. Its aim stays, to say what is worth compiling."""

    is_limited = True

    @property
    def target(self) -> Target:
        own = super().target
        return own if self.is_limited else Target(_UNLIMITED, None, _UNLIMITED - own.aim)


class _Fastest(Planner):
    """Takes the fastest plans that are ready, whatever memory they need."""

    def decide(
        self, now: Situation, target: Target, room: int, is_exact: bool, effort: Effort
    ) -> Decision:
        return super().decide(now, Target(_UNLIMITED), room, True, "least")


def _passing_shapes(graph: GraphModule, inputs: Sequence[Any], role: Any) -> Any:
    return _torch.as_boxed(once_for_each_shape(compiler("eager").compile(graph, inputs, role)))


def _bytes(tensor: torch.Tensor) -> int:
    """Returns a tensor's size. A symbolic dimension counts as traced, and adds no guard."""
    sides = (n if isinstance(n, int) else n.node.hint or 1 for n in tensor.shape)
    return math.prod(sides) * tensor.element_size()
