"""Turns a step's visits into the plain `Chain` that options are chosen for."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from tightfit_chain._plan.engine import Beside, Engine
from tightfit_chain._plan.streams import Moved, Streams
from tightfit_chain._plan.visits import History, Offer, Sizes, Subject, Visit
from tightfit_remat import Chain, ChainLink, LinkOption, Needs, Rerun

Offers = Callable[[Subject, Sizes], list[Offer]]
_NOTHING = (LinkOption(None, 0, 0, 0, 0.0),)
TRAFFIC = 0.1
"""The share of a copy's time that it costs even when compute hides it."""


class Ran(NamedTuple):
    """What has become of a link whose forward is over."""

    option: LinkOption
    is_dropped: bool = False
    can_rerun: bool = True


@dataclass(frozen=True)
class Host:
    """Where values may be parked."""

    room: int = 0
    limit: int = 0
    """The most for the whole process, of which `room` is left."""
    speed: float = 1.0


@dataclass(frozen=True)
class Situation:
    """A step at the moment of a decision: the links that have run, then those to come."""

    visits: Sequence[Visit]
    ran: Sequence[Ran]
    history: History
    host: Host = field(default_factory=Host)
    most_recompute: float = 2.0
    adds: bool = False
    """True if gradients are added to earlier ones, and so do not stay."""
    stepped: Collection[int] = ()
    """The parameters that are updated in backward, whose gradients do not stay either."""
    engine: Engine = field(default_factory=Engine)
    has_backward: bool = True
    streams: Streams = field(default_factory=Streams)

    @cached_property
    def beside(self) -> list[Beside]:
        """What FSDP2 holds at each visit, or else the weights that are off the device."""
        return (self.streams or self.engine).beside(self.visits, self.has_backward)

    def chain(self, offers: Offers, is_sure: bool = False) -> Chain:
        """Returns the step with these offers. If `is_sure`, it counts nothing that is estimated."""
        gradients, rebuilding, links, plain = self._gradients, self._rebuilding, [], 0
        known: dict[object, tuple[tuple[LinkOption, ...], int]] = {}
        for i, (visit, engine) in enumerate(zip(self.visits, self.beside, strict=True)):
            ran = self.ran[i] if i < len(self.ran) else None
            is_source = i + 1 < len(self.ran) and self.ran[i + 1].is_dropped
            key = (
                visit.subject,
                visit.sizes,
                visit.input,
                visit.copies,
                ran,
                is_source,
                self._moved(visit),
            )
            if key not in known:
                known[key] = self._options(visit, offers, ran, is_source)
            options, flops = known[key]
            plain += flops
            late = visit.late + visit.doubt * (not is_sure)
            later, has_begun = late + gradients[2 * i], i <= len(self.ran)
            links.append(
                ChainLink(
                    options,
                    input=visit.input,
                    outputs=visit.volume + (rebuilding[i] or 0),
                    beside_forward=visit.other + engine.forward,
                    beside_backward=visit.other + late + gradients[2 * i + 1] + engine.backward,
                    before=self._before(visit, engine, later, self._sums[i], has_begun, is_sure),
                    follows=visit.follows and visit.input > 0 and rebuilding[i] is not None,
                    has_run=ran is not None,
                    is_dropped=bool(ran and ran.is_dropped),
                )
            )
        return Chain(tuple(links), self.host.room, (self.most_recompute - 1) * plain)

    @cached_property
    def _rebuilding(self) -> list[int | None]:
        """Rebuilding would fetch a block's weights once more, and so inputs are parked instead."""
        return [None] * len(self.visits) if self.streams else self.engine.rebuilding(self.visits)

    def _passes(self, key: int) -> bool:
        """True if a weight's gradient does not stay on the device once autograd has it."""
        return self.adds or key in self.stepped or key in self.streams.keys

    @cached_property
    def _gradients(self) -> list[int]:
        """Returns the gradients of later parts, during each stretch's and each link's backward."""
        first, last, sizes = dict[int, int](), dict[int, int](), dict[int, int]()
        parts = [weights for x in self.visits for weights in (x.before.weights, x.weights)]
        for position, weights in enumerate(parts):
            last |= dict.fromkeys(weights, position)
            sizes |= weights
        for position, weights in reversed(list(enumerate(parts))):
            first |= dict.fromkeys(weights, position)
        changes = [0] * (len(parts) + 1)
        for key in sizes.keys() - self.engine.owners.keys():
            size = sizes[key]  # Autograd keeps a gradient until all its terms have come.
            changes[first[key] if self._passes(key) else 0] += size
            changes[last[key]] -= size
        return list(accumulate(changes))

    @cached_property
    def _sums(self) -> list[int]:
        """Returns the copy that adding a shared weight's gradients takes at each visit.

        Autograd adds in place only to a term that owns its memory alone. A compiled link's term
        does, and so does a sum. Uncompiled code may give a view.
        """
        sums, is_view = [0] * len(self.visits), dict[int, bool]()
        for i, visit in reversed(list(enumerate(self.visits))):
            is_compiled = bool(visit.subject and visit.subject.is_compiled)
            for weights, may_view in (visit.weights, not is_compiled), (visit.before.weights, True):
                for key, size in weights.items():
                    sums[i] = max(sums[i], size * is_view.get(key, False))
                    is_view[key] = may_view and key not in is_view
        return sums

    def _before(
        self, visit: Visit, engine: Beside, later: int, copy: int, has_run: bool, is_sure: bool
    ) -> int:
        """Returns the peak of the stretch before a link, and of taking the link's gradients."""
        forward, backward = (
            x.get(visit.place) for x in (self.history.forward, self.history.backward)
        )
        if is_sure:
            scratch = backward.least(visit.volume) if backward else 0
        else:
            scratch = backward.most(visit.volume) if backward else visit.before.scratch
        weights = ((key, n) for key, n in visit.weights.items() if key not in self.engine.owners)
        passing = sum(n for key, n in weights if self._passes(key))
        own = max(scratch + sum(visit.before.weights.values()), passing + visit.taking)
        own = max(own + copy + engine.before_backward, engine.reducing)
        is_idle = is_sure and not (visit.subject and visit.before.weights)
        peak = later + own + (0 if is_idle else visit.other + visit.volume * bool(visit.subject))
        if not has_run:
            code = forward.most(visit.volume) if forward and not is_sure else 0
            if own := max(code + engine.before_forward, engine.gathering):
                peak = max(peak, visit.other + visit.input + own)
        if not (visit.subject or is_sure):
            peak = max(peak, visit.other + engine.forward + self.history.gap.most(visit.volume))
        return peak

    def _options(
        self, visit: Visit, offers: Offers, ran: Ran | None, is_source: bool
    ) -> tuple[tuple[LinkOption, ...], int]:
        """Returns a link's options, and the FLOPs of its plain forward and backward."""
        if visit.subject is None:
            return _NOTHING, 0
        given = [
            x for x in offers(visit.subject, visit.sizes) if not ran or x.plan == ran.option.plan
        ]
        options = [option for offer in given for option in self._ways(visit, offer, ran)]
        if ran:  # What it has let go of cannot come back.
            now, may_park = ran.option, not (ran.is_dropped or is_source)
            options = [
                each
                for each in options
                if now.activations in ("kept", each.activations)
                and each.parks_input >= (now.parks_input and visit.input > 0)
                and (may_park or not each.parked)
            ]
        return tuple(options), given[0].needs.flops - given[0].recomputed

    def _ways(self, visit: Visit, offer: Offer, ran: Ran | None) -> Iterator[LinkOption]:
        """Yields one plan with each fate that its saved tensors and its input may have."""
        assert visit.subject is not None
        needs, rerun = offer.needs, None
        if visit.subject.can_rerun and (not ran or ran.can_rerun):
            rerun = Rerun(needs.forward_cost, needs.forward_flops, visit.copies)
        kept = LinkOption(
            offer.plan,
            needs.forward,
            needs.backward,
            needs.saved,
            needs.cost,
            offer.recomputed,
            rerun=rerun,
        )
        ways = [kept]
        if rerun and (held := needs.states + visit.copies) < needs.saved:
            ways.append(
                kept._replace(
                    backward=max(needs.backward, needs.forward + needs.outputs) + visit.copies,
                    held=held,
                    cost=needs.cost + rerun.cost,
                    recomputed=offer.recomputed + rerun.flops,
                    activations="recomputed",
                )
            )
        moved = self._moved(visit)
        yield from (self._beside(moved, each, needs) for each in ways) if moved else ways
        if not self.host.room:
            return

        def parking(option: LinkOption, size: int) -> LinkOption:
            if moved:
                return self._beside(moved, option._replace(parked=size, parks_input=True), needs)
            copying = size / self.host.speed * needs.of_a_second
            waiting = max(copying - needs.forward_cost, 0) + TRAFFIC * copying
            return option._replace(cost=option.cost + 2 * waiting, parked=size, parks_input=True)

        if visit.input:
            yield from (parking(each, visit.input) for each in ways)
        if visit.subject.is_compiled and (size := needs.saved - needs.states):
            yield parking(
                kept._replace(held=needs.states, activations="parked"), size + visit.input
            )

    def _moved(self, visit: Visit) -> Moved | None:
        """Returns the weights and gradients whose copies run beside a link, if any do."""
        moved = self.streams.blocks.get(visit.place[0])
        return moved if moved and moved.weights and self.streams.overlaps else None

    def _beside(self, moved: Moved, option: LinkOption, needs: Needs) -> LinkOption:
        """Returns an option with the wait for its own copies and for those of the weights.

        They share the link to the host. And while a link waits for weights, recomputing is free.
        """
        parked, weights, gradients = (
            size / self.host.speed * needs.of_a_second for size in (option.parked, *moved)
        )
        forward = max(needs.forward_cost, weights, parked)
        computing = option.cost - needs.forward_cost
        hidden, backward = sorted([computing, weights + gradients * self.adds + parked])
        return option._replace(cost=forward + backward + TRAFFIC * (parked + hidden))
