"""Chooses the addresses of a new recording, and grows or rebuilds the arena for it.

The calls that followed it in its warm-up step are laid out with it, so that one segment is sized
for a forward and its backward, and a step that would pass the limit is known before it allocates.
Those later addresses are only hints: each is checked against what is alive when its turn comes.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

import torch

from tightfit_graphtree._arguments import Arguments
from tightfit_graphtree._memory.arena import Arena, Lease
from tightfit_graphtree._memory.packing import (
    BEYOND,
    FOREVER,
    Block,
    Placed,
    Range,
    collides,
    merged,
    overflow,
    pack,
)
from tightfit_graphtree._record.staging import Staging
from tightfit_graphtree._trace import Trace, Uncapturable

MOST_REBUILDS = 8
"""The limit on rebuilds. Each records everything again, so they must stop at some point."""

Blocks = dict[int, Block]
"""A call's blocks by buffer index. A copied input at position `p` has the index `~p`."""


class NoRoom(Uncapturable):
    """Recording would take the tree past its byte limit."""


@dataclass(frozen=True)
class Addresses:
    buffers: dict[int, int]
    copies: dict[int, int]  # by the input's position
    donated: tuple[int, ...]  # inputs whose memory is reused once the callable lets go of them
    writes: list[Range]


@dataclass(frozen=True)
class Hint:
    trace: Trace
    addresses: dict[tuple[int, Block], int]


@dataclass(frozen=True)
class _Plan:
    addresses: list[dict[int, int]]  # for this call, then for each later one
    growth: int


def is_wasteful(nbytes: int, ideal: int) -> bool:
    """True if merging the arena into one segment would save enough to be worth recording again."""
    return nbytes - ideal > max(ideal // 8, 2**16)


@dataclass(frozen=True)
class Placer:
    arena: Arena
    step: int
    limit: int | None
    recorded: Sequence[Range]  # what the existing recordings write
    stays_put: Callable[[torch.UntypedStorage], bool]  # whether a later call will read it in place
    rebuild: Callable[[], None]  # drops every recording and every segment

    def lay_out(
        self, arguments: Arguments, staging: Staging, forecast: Sequence[Trace], hint: Hint | None
    ) -> tuple[Addresses, list[Hint]]:
        trace = forecast[0]
        own = self._buffers(trace) | {
            ~slot.members[0][0]: Block(
                self.arena.aligned(slot.nbytes),
                trace.start,
                max(trace.input_needed_until(position) for position, _ in slot.members),
            )
            for slot in staging.slots
        }
        taken, donated = self._taken(arguments, staging, trace)
        calls = [own, *(self._buffers(each) | self._copies(each) for each in forecast[1:])]
        hinted = {
            index: address
            for index, block in own.items()
            if hint is not None
            and (address := hint.addresses.get((index, block))) is not None
            and not collides(address, block, taken)
        }
        first, *later = self._commit(forecast, calls, taken, hinted)

        writes = merged((first[index], first[index] + block.nbytes) for index, block in own.items())
        reused = [at for at, lease in donated.items() if _overlaps(lease, writes)]
        copies = {
            position: first[~slot.members[0][0]] + start
            for slot in staging.slots
            for position, start in slot.members
        }
        hints = [
            Hint(each, {(index, block): addresses[index] for index, block in blocks.items()})
            for each, blocks, addresses in zip(forecast[1:], calls[1:], later, strict=True)
        ]
        return Addresses(first, copies, tuple(reused), writes), hints

    def _buffers(self, trace: Trace) -> Blocks:
        return {
            index: Block(self.arena.aligned(each.nbytes), each.born, each.died or FOREVER)
            for index, each in enumerate(trace.buffers)
        }

    def _copies(self, trace: Trace) -> Blocks:
        return {
            ~each.position: Block(
                self.arena.aligned(each.nbytes),
                trace.start,
                trace.input_needed_until(each.position),
            )
            for each in trace.loose
            if (storage := each.storage()) is None or not self.stays_put(storage)
        }

    def _taken(
        self, arguments: Arguments, staging: Staging, trace: Trace
    ) -> tuple[list[Placed], dict[int, Lease]]:
        """Returns the live blocks, and the inputs that only this call holds, which it may reuse."""
        leases = arguments.release(
            [at for at in staging.fixed if at in trace.released and at not in trace.versioned],
            self.arena,
        )
        until = {lease.start: (lease, FOREVER) for lease in self.arena.live()}
        donated = {at: lease for at, lease in leases.items() if lease.start not in until}
        arguments.restore(self.arena)
        for position, lease in sorted(donated.items(), key=lambda item: trace.released[item[0]]):
            until[lease.start] = lease, trace.released[position]
        taken = [
            (lease.start, Block(self.arena.aligned(lease.stop - lease.start), died=tick))
            for lease, tick in until.values()
        ]
        return taken, donated

    def _commit(
        self,
        forecast: Sequence[Trace],
        calls: list[Blocks],
        taken: list[Placed],
        hinted: dict[int, int],
    ) -> list[dict[int, int]]:
        arena = self.arena
        held = [lease for lease in arena.live() if lease.step < self.step]
        outside = max(trace.beside for trace in forecast)
        allowed = FOREVER
        if self.limit is not None:
            allowed = self.limit - outside + sum(lease.stop - lease.start for lease in held)

        lasting = _lasting(forecast, held)
        plan = self._plan(calls, taken, hinted, lasting)
        if any(lasting) and arena.nbytes + plan.growth > allowed:
            plan = self._plan(calls, taken, hinted, [set() for _ in calls])
        if not plan.growth:
            return plan.addresses

        ideal = self._ideal(calls, taken) if arena.segments else plan.growth
        if ideal <= allowed:
            arena.ideal = max(arena.ideal, ideal)
            grown = arena.nbytes + plan.growth
            can_rebuild = arena.segments and not taken and arena.rebuilds < MOST_REBUILDS
            if can_rebuild and (grown > allowed or is_wasteful(grown, arena.ideal)):
                self.rebuild()
                return replace(self, recorded=())._commit(forecast, calls, taken, {})
        if arena.nbytes + plan.growth > allowed:
            raise NoRoom(f"recording its step would hold more than the limit of {self.limit} bytes")
        base = arena.grow(plan.growth if arena.segments else max(plan.growth, arena.ideal))
        return [
            {index: at if at < BEYOND else at - BEYOND + base for index, at in each.items()}
            for each in plan.addresses
        ]

    def _ideal(self, calls: list[Blocks], taken: list[Placed]) -> int:
        """Returns the size of one segment that would hold these calls and the live tensors."""
        blocks = [block for each in calls for block in each.values()]
        if self.arena.rebuilds and len(self.arena.ranges) == 1:
            # After another rebuild the live tensors would lie where they lie after this one.
            base = self.arena.ranges[0][0]
            taken = [(address - base + BEYOND, block) for address, block in taken]
        else:
            blocks, taken = [*blocks, *(block for _, block in taken)], []
        return overflow([*taken, *zip(pack(blocks, taken, []), blocks, strict=True)])

    def _plan(
        self,
        calls: list[Blocks],
        taken: list[Placed],
        hinted: dict[int, int],
        lasting: list[set[int]],
    ) -> _Plan:
        addresses = [dict(hinted), *({} for _ in calls[1:])]
        placed = [*taken, *((address, calls[0][index]) for index, address in hinted.items())]
        # A buffer that outlives its step goes where no recording writes, so it blocks no replay.
        avoided = [(start, Block(stop - start)) for start, stop in self.recorded]
        for is_lasting in (True, False):
            keys = [
                (call, index)
                for call, blocks in enumerate(calls)
                for index in blocks
                if (index in lasting[call]) == is_lasting and index not in addresses[call]
            ]
            blocks = [calls[call][index] for call, index in keys]
            if is_lasting:
                blocks = [replace(block, born=-FOREVER) for block in blocks]
            found = pack(blocks, placed + avoided if is_lasting else placed, self.arena.ranges)
            placed += zip(found, blocks, strict=True)
            for (call, index), address in zip(keys, found, strict=True):
                addresses[call][index] = address
        return _Plan(addresses, overflow(placed))


def _lasting(forecast: Sequence[Trace], held: Sequence[Lease]) -> list[set[int]]:
    """Returns each call's buffers that outlive a step, such as outputs that the caller keeps."""
    by_owner: dict[Hashable, set[int]] = {}
    for lease in held:
        by_owner.setdefault(lease.owner, set()).add(lease.buffer)
    return [
        by_owner.get(trace.owner, set())
        | {index for index, each in enumerate(trace.buffers) if each.died is None}
        for trace in forecast
    ]


def _overlaps(lease: Lease, ranges: Sequence[Range]) -> bool:
    return any(start < lease.stop and lease.start < stop for start, stop in ranges)
