"""How the room of a step is divided among its calls, and how that changes from step to step.

A graph that is the whole step is planned for all the room. Any other starts on its floor plan.
Once a step has shown the order of calls, each call gets a share, and a graph is planned again where
a share buys a faster plan.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from tightfit_remat import Aim, BudgetError, Option, StepPlan, format_size
from tightfit_step._budget import Budget, Overhead
from tightfit_step._divide.graph import GraphCall, PlannedGraph, Slot
from tightfit_step._divide.room import PlannedFor, Room
from tightfit_step._divide.trace import SeenStep

_FLOOR = Aim("min", most_held=0)
_WORTH_COMPILING = 0.002
"""The least share of a graph's cost that a second compilation must save."""


class Share(NamedTuple):
    """One call's part of the room."""

    aim: Aim
    option: Option
    kept: Aim | None
    """An earlier aim, if the plan that was compiled for it is as good."""


class Shares(NamedTuple):
    """The shares for steps that have about the same room. A call without one runs at its floor."""

    planned_for: PlannedFor
    of: Mapping[Slot, Share]


class Totals(NamedTuple):
    """The figures of one step, in bytes."""

    calls: tuple[GraphCall, ...] = ()
    budget: int | None = None
    peak: int = 0
    uncompiled: int = 0
    outside: int = 0
    """What uncompiled code holds, with its temporaries."""
    overrun: str = ""
    """A warning for the user, if the step is over its budget and may go on."""


@dataclass(frozen=True)
class Division:
    """All that decides which plan a call runs. Its methods return changed copies."""

    budget: Budget | None
    room: Room = field(default_factory=Room)
    overhead: Overhead = field(default_factory=Overhead)
    """The runtime's, enough for every graph that has run."""
    shares: Shares = field(default_factory=lambda: Shares(PlannedFor(), {}))
    earlier: tuple[Shares, ...] = ()
    """The shares for other rooms, such as that of another micro-batch, latest first."""
    retired: frozenset[PlannedGraph] = frozenset()
    """The graphs that must be planned again, whatever their share."""
    refused: Counter[tuple[Slot, ...]] = field(default_factory=Counter)
    """The paths that outgrew other paths' shares, and have not run to their end since."""
    may_round_up: bool = True
    """False once plans for the top of a range of sizes have not fitted together."""

    def in_room(self, room: Room) -> Self:
        """Returns the division for a step that begins with this room."""
        known = [each for each in (self.shares, *self.earlier) if each.planned_for.peak]
        suiting = (each for each in known if each.planned_for.suits(room))
        new = Shares(PlannedFor(room), {})
        shares = min(suiting, key=lambda each: each.planned_for.room.use.adds, default=new)
        earlier = tuple(each for each in known if each is not shares)
        return replace(self, room=room, shares=shares, earlier=earlier)

    def corrected(self, room: Room) -> Self:
        """Returns the division in the middle of a step, when more is known of its room."""
        shares = self.shares if self.shares.planned_for.peak else Shares(PlannedFor(room), {})
        return replace(self, room=room, shares=shares)

    def aim(self, slot: Slot) -> Aim:
        """Returns what to plan a graph for that is one of several in its step."""
        if share := self.shares.of.get(slot):
            return share.aim
        return _FLOOR if self.budget else Aim()

    def whole_aim(self, overhead: Overhead) -> Aim:
        """Returns what to plan a graph for that is the whole step."""
        room = self.room
        if self.budget is None:
            return Aim()
        if self.budget.kind == "min":
            return Aim("min", beside=room.reserved)
        if room.most is None:
            return Aim(fraction=self.budget.value, beside=room.reserved)
        most = overhead.allowance(room.most)
        return Aim(most, beside=most - overhead.allowance(room.aim))

    def serves(self, graph: PlannedGraph, slot: Slot) -> bool:
        """True if the call in this slot should run this compilation of its graph."""
        if graph.planned_for is None or not graph.needs_gradient:
            return True
        if graph in self.retired:
            return False
        if graph.is_whole:
            return graph.planned_for.suits(self.room)
        if graph.planned_for.room.use != self.shares.planned_for.room.use:
            return False
        if share := self.shares.of.get(slot):
            return graph.aim in (share.aim, share.kept)
        return self.budget is None or graph.aim == _FLOOR or graph.is_at_floor

    def keeps(self, calls: Sequence[GraphCall]) -> bool:
        """True if each of these calls would run the same plan again."""
        return all(self.serves(call.graph, call.slot) for call in calls)

    def why_not(self, graph: PlannedGraph) -> str:
        """Returns, in the user's words, why a graph does not serve."""
        then = graph.planned_for.room if graph.planned_for else self.room
        if then.use != self.room.use:
            adds = self.room.use.adds
            return "gradients are being accumulated" if adds else "gradients are used another way"
        if graph.is_whole and graph not in self.retired:
            return f"the step now has {format_size(self.room.aim)}, not {format_size(then.aim)}"
        return "the graph has got its share of the budget"

    def alone(self, call: GraphCall) -> Totals:
        """Returns the figures of a step that is one graph."""
        peak, planned_for = self.overhead.gross(call.peak), call.graph.plan.budget
        budget = self.room.most or (planned_for and self.overhead.gross(planned_for))
        if self.budget and self.budget.kind == "min":
            return Totals((call,), peak + self.room.reserved, peak)
        if budget and peak > budget and call.hooks:
            cause = "Its gradient hooks take memory that no plan can lower."
            return Totals((call,), budget, peak, overrun=_overrun(peak, budget, cause))
        return Totals((call,), budget, peak)

    def after(self, step: SeenStep) -> tuple[Self, Totals]:
        """Returns the division for the steps after this one, and this one's figures.

        Raises `BudgetError` if no plans make it fit.
        """
        peak = step.peak([call.running for call in step.calls])
        gross, reserved, budget = self.overhead.gross, self.room.reserved, self.room.most
        totals = Totals(step.calls, budget, gross(peak), step.uncompiled, step.outside)
        path = tuple(call.slot for call in step.calls)
        waiting = Counter({p: n for p, n in self.refused.items() if p != path[: len(p)]})
        seen = replace(self._with(peak=max(totals.peak, 1)), refused=waiting)
        if self.budget is None:
            return seen, totals
        if self.budget.kind == "min":
            return seen, totals._replace(budget=totals.peak + reserved)
        # A path that was refused twice comes back. Shares that left it out would refuse it again.
        if max(waiting.values(), default=0) > 1 and totals.peak <= (budget or 0):
            return seen, totals
        fastest = gross(step.peak([call.frontier()[0] for call in step.calls]))
        if budget is None:
            budget = int(self.budget.value * (fastest + reserved))
        aim, totals = max(budget - reserved, 0), totals._replace(budget=budget)
        seen = seen._with(is_fastest=fastest <= aim)
        options = [self._options(call) for call in step.calls]
        try:
            plan = step.divided(options, max(self.overhead.allowance(aim), min(peak, aim)))
        except BudgetError as error:
            if totals.peak > budget:
                return seen._over_budget(step, totals, budget, gross(error.floor))
            plan = step.divided([each[:1] for each in options], peak)  # The running plans stay.
        shared = seen._shared(step.calls, plan)
        if totals.peak <= budget:
            return shared, totals
        if shared.keeps(step.calls):
            return seen._over_budget(step, totals, budget, totals.peak)
        cause = "Its graphs are planned again for the next step."
        return shared, totals._replace(overrun=_overrun(totals.peak, budget, cause))

    def after_refusal(self, calls: Sequence[GraphCall]) -> Self:
        """Returns the division after a step was refused at the last of these calls.

        Their graphs go back to their floor plans, on which the step may fit when it is repeated.
        """
        path = tuple(call.slot for call in calls)
        if loose := [call.graph for call in calls if not call.graph.is_at_floor]:
            retired = self.retired | {graph for graph in loose if graph.is_whole}
            refused = self.refused + Counter([path])
            return replace(self._without(loose), retired=retired, refused=refused)
        # It can never fit, so no other path need wait for it.
        others = {p: n for p, n in self.refused.items() if p != path[: len(p)]}
        return replace(self, refused=Counter(others))

    def _options(self, call: GraphCall) -> list[Option]:
        """Returns a call's plans. Its share may only shrink, so that earlier steps still fit."""
        options = [call.running, *call.frontier()]
        if (share := self.shares.of.get(call.slot)) is None:
            return options
        bounds = [call.running, *[share.option] * (not self.serves(call.graph, call.slot))]
        return [o for o in options if any(o.peak <= b.peak and o.held <= b.held for b in bounds)]

    def _shared(self, calls: Sequence[GraphCall], plan: StepPlan) -> Self:
        shares = dict(self.shares.of)
        unplanned = {c.graph.key: c.unplanned for c in sorted(calls, key=lambda c: c.unplanned)}
        for call, option, aim in zip(calls, plan.options, plan.aims, strict=True):
            assert isinstance(aim.budget, int)
            running = call.running
            fits = running.peak <= aim.budget and running.held <= option.held
            is_as_good = fits and option.cost >= running.cost * (1 - _WORTH_COMPILING)
            own = replace(aim, budget=max(aim.budget - unplanned[call.graph.key], 0))
            shares[call.slot] = Share(own, option, call.graph.aim if is_as_good else None)
        shared = replace(self, shares=self.shares._replace(of=shares))
        return shared._with(peak=self.overhead.gross(plan.peak))

    def _over_budget(
        self, step: SeenStep, totals: Totals, budget: int, floor: int
    ) -> tuple[Self, Totals]:
        """Refuses the step, unless it might fit with plans for its own size and no larger one."""
        growth, running = step.stretches[-1].growth, (call.running for call in step.calls)
        shrunk = [Option(int(o.peak / growth), int(o.held / growth), 0) for o in running]
        if self.may_round_up and self.overhead.gross(step.peak(shrunk)) <= budget:
            rounded = [call.graph for call in step.calls if call.graph.tops]
            retired = self.retired.union(rounded)
            exact = replace(self._without(rounded), retired=retired, may_round_up=False)
            cause = "Its plans are for a larger batch. The next are made for its own size."
            return exact, totals._replace(overrun=_overrun(totals.peak, budget, cause))
        # A first step runs on the floor plans, so a budget that is given back must fit those.
        is_shared = any(call.slot in self.shares.of for call in step.calls)
        causes = uncompiled_cause(totals.uncompiled)
        raise BudgetError(floor if is_shared else totals.peak, budget, causes=causes)

    def _with(self, peak: int = 0, is_fastest: bool = True) -> Self:
        room, most, so_far = self.shares.planned_for
        planned_for = PlannedFor(room, max(most, peak), so_far and is_fastest)
        return replace(self, shares=self.shares._replace(planned_for=planned_for))

    def _without(self, graphs: Sequence[PlannedGraph]) -> Self:
        keys = {graph.key for graph in graphs}
        rest = {slot: share for slot, share in self.shares.of.items() if slot[0] not in keys}
        return replace(self, shares=self.shares._replace(of=rest))


def uncompiled_cause(size: int) -> tuple[str, ...]:
    """Returns the sentence that tells the user of this much memory in uncompiled code, if any."""
    held = f"Code that Dynamo did not compile holds {format_size(size)}, which no plan can lower."
    return (f"{held} TORCH_LOGS=graph_breaks finds it.",) if size else ()


def _overrun(peak: int, budget: int, cause: str) -> str:
    held = format_size(peak, round_up=True)
    return f"This step may hold {held}, which is over the budget of {format_size(budget)}. {cause}"
