"""What FSDP2 holds at each place of a step, found by playing its gathers and reductions.

All figures are above what it held as the step began. A *position* counts stretches and links in
turn, as in the walk of the autograd graph.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from tightfit_chain._plan.visits import Visit
from tightfit_step import GroupBytes


class Group(NamedTuple):
    """One of FSDP2's groups in one step."""

    sizes: GroupBytes
    block: str = ""
    """The name of the block that it belongs to, if any."""
    was_gathered: bool = False
    start: int | None = None
    """How many links came before its forward began. None if that is still to come."""
    end: int | None = None


class Beside(NamedTuple):
    """What the engine holds during one link, and in the stretch that leads up to it."""

    forward: int = 0
    backward: int = 0
    before_forward: int = 0
    """While the stretch's own code runs."""
    before_backward: int = 0
    gathering: int = 0
    """The peak of the stretch's gathers in forward, during which none of its own code runs."""
    reducing: int = 0
    """The same for its gathers and reductions in backward."""


class _Event(NamedTuple):
    """The start or the end of a group's forward. In backward each is undone, in reverse."""

    link: int
    order: tuple[int, ...]
    group: int
    is_start: bool
    is_long: bool
    """True if the group stays in its forward over several links."""


@dataclass(frozen=True)
class Engine:
    """The groups of a step. Unless it `has_buffers`, only the gradients that stay are counted."""

    groups: Sequence[Group] = ()
    owners: Mapping[int, int] = field(default_factory=dict)
    """The group of each weight, by the weight's key."""
    has_buffers: bool = True

    def beside(self, visits: Sequence[Visit], has_backward: bool) -> list[Beside]:
        if not self.groups:
            return [Beside()] * len(visits)
        events = self._events(visits)
        sizes = [x.sizes if self.has_buffers else _only_gradients(x.sizes) for x in self.groups]
        before = [
            x.gathered * group.was_gathered for x, group in zip(sizes, self.groups, strict=True)
        ]
        play = _Play(sizes, before, [event.group for event in events if not event.is_start])
        by_link = [[x for x in events if x.link == index] for index in range(len(visits))]
        forward = [play.forward(own) for own in by_link]
        backward = [(0, 0, 0)] * len(visits)
        if has_backward:
            made = self._made(visits)
            for index in reversed(range(len(visits))):
                backward[index] = play.backward(
                    by_link[index], made[2 * index + 1], made[2 * index]
                )
        return [
            Beside(*(max(size, 0) for pair in zip(one, other, strict=True) for size in pair))
            for one, other in zip(forward, backward, strict=True)
        ]

    def rebuilding(self, visits: Sequence[Visit]) -> list[int | None]:
        """Returns for each link what gathering takes to rebuild its input. None if it cannot be.

        That runs the block before, which backward prefetches in any case. So ranks need not agree
        on it. But no earlier block is there yet, and so only every other input can be rebuilt.
        """
        found: list[int | None] = [0] * len(visits)
        if not self.groups:
            return found
        ends = [event.group for event in self._events(visits) if not event.is_start]
        pairs = ((self.groups[one], self.groups[other]) for one, other in pairwise(ends))
        counts = Counter(group.block for group in self.groups)
        prefetched = {
            (one.block, other.block): one.sizes.gathered * self.has_buffers
            for one, other in pairs
            if counts[one.block] == counts[other.block] == 1 and not other.sizes.ahead_in_backward
        }
        for index, (earlier, visit) in enumerate(pairwise(visits), start=1):
            is_free = index == 1 or not (earlier.follows and found[index - 1] is not None)
            found[index] = prefetched.get((earlier.place[0], visit.place[0])) if is_free else None
        return found

    def _events(self, visits: Sequence[Visit]) -> list[_Event]:
        places: dict[str, list[int]] = {}
        for index, visit in enumerate(visits):
            places.setdefault(visit.place[0], []).append(index)
        last, events = len(visits) - 1, list[_Event]()
        after_blocks = max(
            (places[x.block][-1] + 1 for x in self.groups if x.block in places), default=last
        )
        for index, group in enumerate(self.groups):
            own = places.get(group.block)
            if group.block and not own and group.start is None:  # This step skips it.
                continue
            start = (own[0] if own else after_blocks) if group.start is None else group.start
            end = (own[-1] + 1 if own else last) if group.end is None else group.end
            start, end = min(start, last), min(max(start, end), last)
            order = 1, -end, index
            events.append(_Event(start, (*order, 0), index, True, end > start + 1))
            events.append(
                _Event(
                    end,
                    (0, -start, -index) if start < end else (*order, 1),
                    index,
                    False,
                    end > start + 1,
                )
            )
        return sorted(events)

    def _made(self, visits: Sequence[Visit]) -> list[Counter[int]]:
        """Returns for each position the whole gradients that are first made there, by group."""
        parts = [weights for x in visits for weights in (x.before.weights, x.weights)]
        made, seen = [Counter[int]() for _ in parts], set[int]()
        for position in reversed(range(len(parts))):
            for key, size in parts[position].items():
                if key in self.owners and key not in seen:
                    made[position][self.owners[key]] += size
                    seen.add(key)
        return made


class _Play:
    """FSDP2's memory as a step goes on. `ends` is the order in which the groups' forwards end."""

    def __init__(self, sizes: Sequence[GroupBytes], before: list[int], ends: list[int]) -> None:
        self._sizes, self._ends = sizes, ends
        self._gathered, self._gradients = before.copy(), Counter[int]()
        self._rest = -sum(before)
        self._buffer, self._reductions = 0, list[int]()

    def _held(self) -> int:
        own = sum(self._gathered) + self._gradients.total() + sum(self._reductions)
        return own + self._buffer + self._rest

    def _missing(self, group: int) -> int:
        whole = self._sizes[group].gathered
        return whole * (self._gathered[group] < whole)

    def forward(self, events: Sequence[_Event]) -> tuple[int, int, int]:
        """Plays a stretch. Returns what is held in the link after it, in it, and in its gathers."""
        steady, peak = self._held(), 0
        for event in events:
            own = self._sizes[event.group]
            if not event.is_start:
                self._gathered[event.group] = own.after_forward
            elif whole := self._missing(event.group):
                # The last gather's buffer lives until this one's has arrived.
                peak = max(peak, self._held() + whole + own.sending)
                self._buffer, self._gathered[event.group] = whole + own.ahead_in_forward, whole
            steady = max(steady, self._held())
        return self._held(), steady, peak

    def backward(
        self, events: Sequence[_Event], in_link: Counter[int], in_stretch: Counter[int]
    ) -> tuple[int, int, int]:
        """Plays a link's backward and then its stretch's. Returns the same as `forward`."""
        link, peak = self._held(), 0
        self._gradients += in_link
        has_own_group = len({event.group for event in events}) < len(events)
        steady = 0 if has_own_group and in_link else self._held()
        for event in reversed(events):
            peak = max(
                peak, (self._reduce if event.is_start else self._gather)(event.group, event.is_long)
            )
            steady = max(steady, self._held())
        reduced = {event.group for event in events if event.is_start}
        self._gradients.update({x: n for x, n in in_stretch.items() if x not in reduced})
        return link, steady, peak

    def _gather(self, group: int, is_long: bool) -> int:
        own, place = self._sizes[group], self._ends.index(group)
        self._rest += own.unreduced * is_long
        self._buffer, whole = 0, self._missing(group)
        peak = self._held() + whole + max(whole, own.sending * bool(whole))
        self._gathered[group] = own.gathered
        self._buffer, sending = own.ahead_in_backward, 0
        if place and not own.ahead_in_backward:
            self._buffer = self._missing(earlier := self._ends[place - 1])
            sending = self._sizes[earlier].sending * bool(self._buffer)
        return max(peak, self._held() + sending)

    def _reduce(self, group: int, is_long: bool) -> int:
        own = self._sizes[group]
        self._gradients.pop(group, None)
        self._rest += own.unreduced * (not is_long)
        peak = self._held() + own.gradients + own.reduced * (not own.reducing)
        self._gathered[group] = own.after_backward
        if own.reducing:
            self._reductions = [*self._reductions, own.reducing][-own.reductions :]
            peak = max(peak, self._held() + max(own.gradients, own.reduced))
        self._rest += own.left
        return peak


def _only_gradients(sizes: GroupBytes) -> GroupBytes:
    return GroupBytes(0, left=sizes.left, unreduced=sizes.unreduced)
