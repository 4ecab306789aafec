"""What a chain keeps from one step to the next, and what it needs from its backend."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import torch

from tightfit_chain._find.blocks import Block
from tightfit_chain._plan.describe import Host
from tightfit_chain._plan.planner import Decision, Planner, Target
from tightfit_chain._plan.visits import History
from tightfit_chain._run.foreseeing import Refused
from tightfit_chain._run.peers import Peers
from tightfit_graph import Schedule
from tightfit_remat import BudgetError, Option, Plan
from tightfit_step import PlannedGraph, Tracker

_Call = Callable[..., Any]
_UNLIMITED = 2**60
_POINTS = 16


class Unfit(Exception):
    """The chain cannot keep its step within the limit. The whole graph still may."""

    def __init__(self, error: BudgetError) -> None:
        super().__init__(error)
        self.error = error


class Untraceable(Exception):
    """Dynamo has not compiled a block, and none of the block has run."""

    def __init__(self, why: str, is_break: bool, is_limit: bool = False) -> None:
        super().__init__(why)
        self.why, self.is_break, self.is_limit = why, is_break, is_limit


class Tools(Protocol):
    """The compiler, and the knowledge of training libraries."""

    def compiled(
        self, function: _Call, varying: Sequence[str], *, is_whole: bool, most: int
    ) -> _Call:
        """Returns the function with its graphs as links, and symbolic sizes in `varying` arguments.

        If `is_whole`, a call raises `Untraceable` at a graph break or after `most` traces.
        """

    def may_checkpoint(self, block: Block, arguments: Sequence[Any]) -> bool:
        """True if the script or the model's library offers a plain checkpoint for this call."""

    def is_disabled(self) -> bool:
        """True if the script has turned compiling off for the code that is running."""

    def planning(self, blocks: Sequence[Block]) -> AbstractContextManager[object]:
        """Returns a context in which these blocks' own checkpoints are skipped."""

    def guard(self, value: Any, dependents: Sequence[torch.Tensor]) -> None:
        """Watches a tensor or a late field, whose gradient lacks the part from its dependents."""


class Finished(NamedTuple):
    """A step whose forward is over."""

    decision: Decision
    peak: int
    forward_peaks: Sequence[int]
    uncompiled: int
    """What the code outside the links keeps for backward."""

    @property
    def engine(self) -> int:
        """The most that FSDP2's gathers and reductions hold, beside the gradients that stay."""
        now = self.decision.situation
        groups = [
            x._replace(sizes=x.sizes._replace(left=0, unreduced=0)) for x in now.engine.groups
        ]
        passing = replace(now.engine, groups=groups, has_buffers=True)
        return max(map(max, passing.beside(now.visits, now.has_backward)))

    def as_one_graph(self, key: Hashable, held: int) -> PlannedGraph:
        """Returns the step as a tracker counts it.

        Its frontier is a straight line down to links that hold only their inputs.
        """
        decision, cost = self.decision, self.decision.plan.cost
        saved = sum(option.held for option in decision.plan.options)
        freed = sorted({saved * part // _POINTS for part in range(_POINTS + 1)})
        options = tuple(
            Option(self.peak - n, held - n, cost * (1 + n / max(saved, 1))) for n in freed
        )
        plan = Plan(Schedule((), 0), decision.budget, self.peak, held, cost, 0.0, 0, 0, 0, options)
        visits = decision.situation.visits
        weights = {
            key: n for x in visits for key, n in (*x.weights.items(), *x.before.weights.items())
        }
        engine, away = decision.situation.engine, decision.situation.streams.keys
        own = sum(n for key, n in weights.items() if key not in engine.owners and key not in away)
        gradients = own * (not decision.situation.adds)
        gradients += max(sum(x.sizes.left + x.sizes.unreduced for x in engine.groups), 0)
        left = gradients + visits[0].late
        working = max((max(x.forward, x.backward) for x in decision.plan.options), default=0)
        return PlannedGraph(
            key, plan, is_whole=True, gradients=gradients, left=left, working=working
        )


@dataclass(eq=False)
class Job:
    """All the steps of one backend. It holds no module and no tensor."""

    tracker: Tracker
    tools: Tools
    fraction: float | None = None
    """The budget, if that is a share of the fastest plan's peak."""
    most_recompute: float = 2.0
    counts_flops: bool = False
    """True if costs are FLOPs, and not seconds."""
    host: Callable[[torch.device], Host] = lambda _: Host()
    planner: Planner = field(default_factory=Planner)
    peers: Peers = field(default_factory=Peers)
    histories: defaultdict[bool, History] = field(default_factory=lambda: defaultdict(History))
    """By whether the steps have gradients."""
    kinds: dict[Hashable, Any] = field(default_factory=dict)
    programs: dict[_Call, _Call] = field(default_factory=dict)
    traces: int = 0
    """How many graphs have been traced. The backend counts them."""
    has_collectives: bool = False
    """Set by the backend once it has traced one."""
    has_garbage: bool = False
    """Set by the backend when Dynamo has run, whose cycles may hold frames that have returned."""
    latest: Finished | None = None
    """The latest step that had gradients."""
    refused: Refused | None = None
    """The step of the running call, if it has not fitted."""

    @property
    def target(self) -> Target:
        room = self.tracker.room
        if self.tracker.running and not self.tracker.running.is_training:
            return (
                Target(_UNLIMITED) if room.most is None else Target(room.most, None, room.reserved)
            )
        return Target(room.most, self.fraction, room.reserved)
