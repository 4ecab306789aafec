"""The time of a step and of its copies, by the cost model."""

from collections.abc import Iterator
from typing import NamedTuple

from tightfit_chain._plan.describe import TRAFFIC, Situation
from tightfit_chain._plan.streams import Moved
from tightfit_chain._plan.visits import Offer, Visit
from tightfit_remat import ChainPlan, LinkOption


class Traffic(NamedTuple):
    """Some copies, in bytes and in seconds, and the compute that they run beside."""

    fetched: int = 0
    sent: int = 0
    copying: float = 0.0
    waiting: float = 0.0
    computing: float = 0.0

    @staticmethod
    def of(
        fetched: int, sent: int, speed: float, overlaps: bool, computing: float = 0.0
    ) -> "Traffic":
        copying = (max(fetched, sent) if overlaps else fetched + sent) / speed
        hidden = min(copying, computing) * overlaps
        return Traffic(fetched, sent, copying, copying - (1 - TRAFFIC) * hidden, computing)

    def plus(self, other: "Traffic", times: int = 1) -> "Traffic":
        return Traffic._make(a + times * b for a, b in zip(self, other, strict=True))


def step_traffic(step: Situation, plan: ChainPlan, adds: bool) -> Traffic:
    """Returns that of one forward and backward."""
    streams, speed, nothing = step.streams, step.host.speed, Moved()
    earlier = {later: name for name, later in streams.following.items()}
    total, seen = Traffic(), set[str]()

    def add(fetched: int, sent: int, computing: float = 0.0) -> None:
        nonlocal total
        total = total.plus(Traffic.of(fetched, sent, speed, streams.overlaps, computing))

    def take(gradients: int) -> tuple[int, int]:
        return gradients * adds, gradients

    for each in (*streams.tables, streams.head):
        add(each.weights, 0)
        add(*take(each.gradients))
    for visit, option in zip(step.visits, plan.options, strict=True):
        name, (forward, backward) = visit.place[0], _seconds(visit, option)
        own = following = before = nothing
        if name in streams.blocks and name not in seen:
            seen.add(name)
            own, before = streams.blocks[name], streams.blocks.get(earlier.get(name, ""), nothing)
            following = streams.blocks.get(streams.following.get(name, ""), nothing)
        add(own.weights * ((name not in earlier) + (name not in streams.following)), 0)
        add(following.weights, option.parked, forward)
        old, new = take(own.gradients)
        add(before.weights + option.parked + old, new, backward)
    return total


def cost_of_a_second(step: Situation) -> float:
    offers = (x for each in step.visits if each.subject for x in _offers(each))
    return next((each.needs.of_a_second for each in offers), 1.0)


def _seconds(visit: Visit, option: LinkOption) -> tuple[float, float]:
    """Returns the compute of a link's forward and of its backward."""
    if visit.subject is None:
        return 0.0, 0.0
    needs = next(each.needs for each in _offers(visit) if each.plan == option.plan)
    backward = needs.cost - needs.forward_cost * (option.activations != "recomputed")
    return needs.forward_cost / needs.of_a_second, backward / needs.of_a_second


def _offers(visit: Visit) -> Iterator[Offer]:
    assert visit.subject is not None
    yield from visit.subject.ready(visit.sizes, False)
    yield from visit.subject.others(visit.sizes, 0)
