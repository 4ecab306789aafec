"""Decides what each link of a step runs, and when one more plan is worth compiling.

Choosing among the plans that exist takes milliseconds. Others are looked at only if

- none that exist fit, or they would recompute about as much as checkpointing does;
- the same sizes have come twice in a row, as they will for the rest of most such jobs; or
- by the cost model, the steps so far have lost about the time that compiling takes.

No clock is read, so two runs of a script compile the same plans at the same steps.
"""

from collections.abc import Collection, Hashable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Literal, NamedTuple

from tightfit_chain._plan.describe import Situation
from tightfit_chain._plan.visits import Offer, Sizes, Subject
from tightfit_remat import (
    Chain,
    ChainPlan,
    LinkOption,
    check_chain,
    choose_chain,
    fastest_chain,
    lowest_chain,
)

_WORTH_A_PLAN = 1.025
"""One more plan is compiled if the step would otherwise take this many times as long."""
_COMPILING = 10.0
"""The seconds that one more plan is taken to cost."""
_LIKE_CHECKPOINTING = 0.5
"""The share of its forward that a checkpointed block repeats at the least."""
_TILES_FREE = 0.7
"""The share of a link's working memory that tiles are expected to free."""
_MEASURED = 1.15
"""If estimates raise the floor by no more than this factor, they are only margins."""
_REMEMBERED = 256
_SAME_ROOM = 1.02


Effort = Literal["least", "enough", "best"]
"""When new plans are looked at: if none fits, also if much is recomputed, or always."""


class Target(NamedTuple):
    """The memory for a step: bytes, a share of its fastest plan's peak, or else its floor."""

    most: int | None = None
    fraction: float | None = None
    reserved: int = 0
    """What to leave free of it, as far as the floor allows."""

    @property
    def aim(self) -> int:
        """The bytes to plan for, or 0 if only the step's own size will tell."""
        return max((self.most or 0) - self.reserved, 0)


@dataclass(frozen=True)
class Decision:
    situation: Situation
    chain: Chain
    plan: ChainPlan
    aim: int
    """The bytes that the plan was chosen for. Its peak is higher only if it is the floor's."""
    budget: int

    @cached_property
    def peaks(self) -> list[tuple[int, int]]:
        """The peak of each link's forward and backward, from the checker."""
        return check_chain(self.chain, self.plan, self.plan.peak)


class _Known(NamedTuple):
    """An earlier choice. It `has_looked` if plans that are not compiled were considered too."""

    aim: int
    chain: Chain
    plan: ChainPlan
    has_looked: bool

    def serves(self, aim: int) -> bool:
        if self.plan.peak > self.aim:  # It is the floor.
            return aim <= _SAME_ROOM * self.aim
        return self.plan.peak <= aim <= _SAME_ROOM * self.aim


class Planner:
    """The decisions of one job. `room` is always the memory that is free just now."""

    def __init__(self) -> None:
        self._known: dict[Chain, _Known] = {}
        """By the chain of the plans that were ready."""
        self._lost = 0.0

    def decide(
        self, now: Situation, target: Target, room: int, is_exact: bool, effort: Effort
    ) -> Decision:
        """Returns a checked plan. All the options in it are ready to compile.

        If nothing fits, the plan is the floor's. Unless `is_exact`, sizes may be rounded up.
        """
        decision = self._decide(now, target, room, is_exact, effort)
        while new := _not_ready(decision):
            for (subject, plan), sizes in new.items():
                subject.lower(plan, sizes, room)
            decision = self._decide(now, target, room, True, "least")
        decision.peaks  # noqa: B018
        return decision

    def foresee(self, now: Situation, target: Target, room: int) -> Decision:
        """Returns the plan of a step that is not run. It compiles nothing."""
        aim, budget = _aim(now, target, room)
        chain, plan = self._look(now, aim, room)
        return _decision(now, chain, plan, aim, budget, target)

    def offered(self, now: Situation, room: int) -> Chain:
        """Returns the step with every plan that has been found so far."""
        return now.chain(partial(_offers, plans=None, room=room, is_exact=True))

    def emptiest(self, now: Situation) -> Decision:
        """Returns the plan in which links that have all run keep only their inputs, if they can."""
        chain = now.chain(partial(_offers, plans=(), room=0, is_exact=True))
        links = (
            x._replace(options=(min(x.options, key=lambda o: (o.held, o.cost)),))
            for x in chain.links
        )
        plan = fastest_chain(Chain(tuple(links)))
        return Decision(now, chain, plan, 0, plan.peak)

    def has_room(self, now: Situation, most: int, room: int) -> bool:
        """True if a step that is not run would fit. It searches no further than it must."""
        if choose_chain(now.chain(partial(_offers, plans=(), room=room, is_exact=True)), most):
            return True
        return self.foresee(now, Target(most), room).plan.peak <= most

    def peak_as_known(self, decision: Decision) -> int:
        """Returns the peak of a step that has run, from what has been measured of it since."""
        offers = partial(_offers, plans=(), room=0, is_exact=True, is_sure=True)
        chain = decision.situation.chain(offers, is_sure=True)
        links = (
            link._replace(
                options=tuple(x for x in link.options if _is_same_way(x, option)),
                is_dropped=is_rebuilt,
            )
            for link, option, is_rebuilt in zip(
                chain.links, decision.plan.options, decision.plan.rebuilt, strict=True
            )
        )
        return fastest_chain(Chain(tuple(links))).peak

    def note_step(self, decision: Decision) -> None:
        """Adds up what steps lose for want of plans, at the most."""
        for visit, option in zip(decision.situation.visits, decision.plan.options, strict=True):
            if visit.subject and visit.subject.is_compiled:
                offers = visit.subject.ready(visit.subject.rounded(visit.sizes), False)
                own = next(offer for offer in offers if offer.plan == option.plan)
                share = option.recomputed / max(own.needs.flops, 1)
                self._lost += option.cost * max(share, _WORTH_A_PLAN - 1) / own.needs.of_a_second

    def floor(self, now: Situation, room: int) -> tuple[int, Decision]:
        """Returns the least memory in which the step is known to fit, counting no estimate."""
        offers = partial(_offers, plans=None, room=room, is_exact=True, is_sure=True)
        least, plan = lowest_chain(chain := now.chain(offers, is_sure=True))
        return least, Decision(now, chain, plan, least, least)

    def _decide(
        self, now: Situation, target: Target, room: int, is_exact: bool, effort: Effort
    ) -> Decision:
        aim, budget = _aim(now, target, room)
        if effort == "enough" and self._lost >= _COMPILING:
            effort = "best"
        are_compiled = all(
            x.subject.ready(x.sizes if is_exact else x.subject.rounded(x.sizes), False)
            for x in now.visits
            if x.subject
        )
        for exact in dict.fromkeys([is_exact, True] * are_compiled):
            chain = now.chain(partial(_offers, plans=(), room=room, is_exact=exact))
            known = self._choose(chain, aim)
            is_good = known and (effort == "least" or not _recomputes_much(now, known.plan))
            if known and (known.has_looked or (is_good and effort != "best")):
                return _decision(now, known.chain, known.plan, aim, budget, target)
            if is_good:
                break
        self._lost = 0.0
        decision = self.foresee(now, target, room)
        if are_compiled and not _not_ready(decision):
            ready = now.chain(partial(_offers, plans=(), room=room, is_exact=True))
            self._remember(ready, _Known(aim, decision.chain, decision.plan, has_looked=True))
        return decision

    def _choose(self, chain: Chain, aim: int) -> _Known | None:
        if (known := self._known.get(chain)) and known.serves(aim):
            return known
        plan = choose_chain(chain, aim)
        return self._remember(chain, _Known(aim, chain, plan, has_looked=False)) if plan else None

    def _remember(self, chain: Chain, known: _Known) -> _Known:
        if len(self._known) >= _REMEMBERED:
            del self._known[next(iter(self._known))]
        self._known[chain] = known
        return known

    def _look(self, now: Situation, aim: int, room: int) -> tuple[Chain, ChainPlan]:
        """Returns the best plan that takes at most one new plan of each graph, if one fits."""
        coming = {x.subject: x.sizes for x in reversed(now.visits[len(now.ran) :]) if x.subject}

        is_sure = False

        def described(plans: Collection[Hashable] | None) -> Chain:
            offers = partial(_offers, plans=plans, room=room, is_exact=True, is_sure=is_sure)
            return now.chain(offers, is_sure)

        while True:
            best = choose_chain(every := described(None), aim)
            wanting = [x for x in coming if _wants_tiles(now, every, best, aim, x)]
            is_tight = best is None or best.cost > _WORTH_A_PLAN * fastest_chain(every).cost
            if not any([x.widen(coming[x], room, x in wanting) for x in coming if is_tight]):  # noqa: C419
                break
        if best is None:
            floor, best = lowest_chain(every)
            is_sure = True  # Margins would let the other links hold more than the floor needs.
            least, sure = lowest_chain(described(None))
            is_sure = _MEASURED * least >= floor
            aim, best = (least, sure) if is_sure else (floor, best)
        new = {x: {offer.plan for offer in x.others(coming[x], room)} for x in coming}
        allowed = {option.plan for option in best.options} & set[Hashable]().union(*new.values())
        for subject, plans in new.items():
            found: list[tuple[float, int, set[Hashable], ChainPlan]] = []
            for own in (
                [set(), *({plan} for plan in _in_order(subject, coming[subject], room))]
                if plans & allowed
                else []
            ):
                if not (own or subject.ready(coming[subject], False)):
                    continue
                if plan := choose_chain(described(trial := allowed - plans | own), aim):
                    found.append(
                        (plan.cost * (_WORTH_A_PLAN if own else 1), len(found), trial, plan)
                    )
            if found:
                *_, allowed, best = min(found)
        return described(allowed), best


def _decision(
    now: Situation, chain: Chain, plan: ChainPlan, aim: int, budget: int | None, target: Target
) -> Decision:
    return Decision(
        now, chain, plan, aim, plan.peak + target.reserved if budget is None else budget
    )


def _not_ready(decision: Decision) -> dict[tuple[Subject, Hashable], Sizes]:
    pairs = zip(decision.situation.visits, decision.plan.options, strict=True)
    return {
        (x.subject, o.plan): x.sizes
        for x, o in pairs
        if x.subject and not x.subject.is_ready(o.plan)
    }


def _is_same_way(one: LinkOption, other: LinkOption) -> bool:
    return len({(each.plan, each.activations, each.parks_input) for each in (one, other)}) == 1


def _in_order(subject: Subject, sizes: Sizes, room: int) -> list[Hashable]:
    return [offer.plan for offer in subject.others(sizes, room)]


def _offers(
    subject: Subject,
    sizes: Sizes,
    *,
    plans: Collection[Hashable] | None,
    room: int,
    is_exact: bool,
    is_sure: bool = False,
) -> list[Offer]:
    """Returns the plans that are ready, and those among `plans`. None stands for all."""
    sizes = sizes if is_exact else subject.rounded(sizes)
    others = subject.others(sizes, room) if plans is None or plans else []
    return [
        *subject.ready(sizes, is_sure),
        *(x for x in others if plans is None or x.plan in plans),
    ]


def _aim(now: Situation, target: Target, room: int) -> tuple[int, int | None]:
    """Returns the bytes to plan for, and the budget. Under `min` they are 0 and None."""
    budget = target.most
    if target.fraction is not None:
        offers = partial(_offers, plans=None, room=room, is_exact=True, is_sure=True)
        every = replace(now, ran=()).chain(offers, is_sure=True)
        budget = int(target.fraction * (fastest_chain(every).peak + target.reserved))
    return max((budget or 0) - target.reserved, 0), budget


def _recomputes_much(now: Situation, plan: ChainPlan) -> bool:
    """True if compiled links that are still to run repeat about as much as checkpoints would."""
    again = forward = 0
    for i, (visit, option) in enumerate(zip(now.visits, plan.options, strict=True)):
        if i >= len(now.ran) and option.rerun and visit.subject:
            again += option.recomputed + option.rerun.flops * plan.rebuilt[i]
            forward += option.rerun.flops
        elif i >= len(now.ran) and visit.subject and visit.subject.is_compiled:
            again, forward = again + option.recomputed, forward + option.recomputed // 2
    return again > _LIKE_CHECKPOINTING * forward


def _wants_tiles(
    now: Situation, chain: Chain, best: ChainPlan | None, aim: int, subject: Subject
) -> bool:
    """True if the step would be faster, or fit at all, with less working memory in these links."""
    if best is None:
        return True

    def leaner(option: LinkOption) -> LinkOption:
        forward, backward = (int(n - _TILES_FREE * max(n - option.held, 0)) for n in option[1:3])
        return option._replace(forward=forward, backward=backward)

    links = tuple(
        link._replace(options=tuple(map(leaner, link.options)))
        if x.subject is subject and not link.has_run
        else link
        for x, link in zip(now.visits, chain.links, strict=True)
    )
    better = choose_chain(Chain(links, chain.host, chain.most_recomputed), aim)
    return better is not None and best.cost > _WORTH_A_PLAN * better.cost
