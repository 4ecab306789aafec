"""Keeps the arenas of a tree, and adds recordings to it within its limits."""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from tightfit_graphtree._arguments import Arguments
from tightfit_graphtree._graph import Graph
from tightfit_graphtree._memory.arena import Arena
from tightfit_graphtree._memory.cpu import Cpu
from tightfit_graphtree._memory.cuda import Cuda
from tightfit_graphtree._memory.packing import merged
from tightfit_graphtree._record.addresses import MOST_REBUILDS, Hint, NoRoom, Placer, is_wasteful
from tightfit_graphtree._record.recording import Recording
from tightfit_graphtree._record.shapes import Shapes, ShapeState
from tightfit_graphtree._record.staging import Residents, stage
from tightfit_graphtree._record.walk import Walk
from tightfit_graphtree._trace import Trace, Uncapturable

_MOST_RECORDINGS = 512  # of one shape: a block may be called once for each layer of a model
_MOST_TRIES_FOR_ROOM = 4
"""Attempts to record under the byte limit. Dropped outputs free room in a few steps, or never."""
_MOST_MOVES = 3  # after which a parameter must stay put for a step before it is read in place


@dataclass(frozen=True)
class Limits:
    max_bytes: int | None
    max_shapes: int
    max_siblings: int


class Recorder:
    def __init__(self) -> None:
        self.arenas: dict[torch.device, Arena] = {}
        self.tables = weakref.WeakSet[Shapes]()
        self.count = 0
        self._residents = Residents()

    def recordings(self) -> Iterator[Recording]:
        for shapes in list(self.tables):
            for shape in shapes.states.values():
                yield from shape.recordings

    def in_arena(self, tensor: torch.Tensor) -> bool:
        arena = self.arenas.get(tensor.device)
        return arena is not None and arena.lease_of(tensor) is not None

    def note(self, shape: ShapeState, arguments: Arguments, walk: Walk) -> None:
        """Updates the records after a call that no recording could replay."""
        current = [each for each in shape.recordings if not each.is_stale()]
        shape.moves += len(current) < len(shape.recordings)
        shape.recordings = current
        self._residents.note(arguments, walk.number)

    def record(
        self,
        graph: Graph,
        shape: ShapeState,
        arguments: Arguments,
        walk: Walk,
        hint: Hint | None,
        limits: Limits,
    ) -> Recording:
        """Records this call, or raises `Uncapturable`."""
        forecast = [hint.trace] if hint else self._forecast(shape, limits)
        trace = forecast[0]
        arena = self._arena(trace.device)
        crowded = self._check_limits(shape, arena, walk, limits)

        def stays(tensor: torch.Tensor) -> bool:
            if arena.lease_of(tensor) is not None:
                return not crowded
            is_settled = not crowded and shape.moves < _MOST_MOVES
            return self._residents.stays(tensor, walk.number, trust_parameters=is_settled)

        staging = stage(arguments, trace, stays)
        recorded = merged(
            span for each in self.recordings() if each.arena is arena for span in each.writes
        )
        fixed = weakref.WeakSet(arguments.values[at].untyped_storage() for at in staging.fixed)
        placer = Placer(
            arena,
            walk.number,
            limits.max_bytes,
            recorded,
            stays_put=lambda storage: storage in fixed or self._residents.is_parameter(storage),
            rebuild=lambda: self._rebuild(arena, walk),
        )
        try:
            addresses, hints = placer.lay_out(arguments, staging, forecast, hint)
        except NoRoom as error:
            shape.cramped += 1
            if shape.cramped >= _MOST_TRIES_FOR_ROOM:
                shape.objection = str(error)
            raise
        try:
            recording = Recording(graph, trace, arguments, staging, addresses, arena)
        except Exception as error:
            summary = f"its capture failed with {type(error).__name__}: {error}".splitlines()[0]
            shape.objection = str(error) if isinstance(error, Uncapturable) else summary
            raise Uncapturable(shape.objection) from None
        if hint is None:
            walk.hints = hints
        self.count += 1
        recording.number, recording.parent = self.count, walk.parent
        shape.recorded += 1
        shape.recordings.append(recording)
        return recording

    def compact(self, walk: Walk) -> None:
        """Between steps, replaces an idle arena whose segments fit its recordings badly."""
        for arena in self.arenas.values():
            nbytes = arena.nbytes
            misfit = 0 < nbytes < arena.ideal or is_wasteful(nbytes, arena.ideal)
            if misfit and arena.rebuilds < MOST_REBUILDS and not arena.live():
                self._rebuild(arena, walk)

    def clear(self) -> None:
        for shapes in list(self.tables):
            shapes.states.clear()
        for arena in self.arenas.values():
            arena.clear()
        self.arenas.clear()
        self.count, self._residents = 0, Residents()

    def _arena(self, device: torch.device) -> Arena:
        if device not in self.arenas:
            self.arenas[device] = Arena(Cuda(device) if device.type == "cuda" else Cpu())
        return self.arenas[device]

    def _rebuild(self, arena: Arena, walk: Walk) -> None:
        for shapes in list(self.tables):
            for shape in shapes.states.values():
                shape.recordings = [r for r in shape.recordings if r.arena is not arena]
        arena.clear()
        arena.rebuilds += 1
        walk.hints = []

    def _forecast(self, shape: ShapeState, limits: Limits) -> list[Trace]:
        traces = shape.forecast()
        if limits.max_bytes is None:
            traces = [each for each in traces if each.objection is None]
        elif any(each.opaque for each in traces):
            shape.objection = (
                "its step has an opaque callable, whose memory cannot be kept under a limit"
            )
            raise Uncapturable(shape.objection)
        return [each for each in traces if each.device == traces[0].device]

    def _check_limits(self, shape: ShapeState, arena: Arena, walk: Walk, limits: Limits) -> bool:
        """True if `max_siblings` is reached, so this recording must copy more tensors."""
        siblings = sum(each.parent == walk.parent for each in shape.recordings)
        if siblings >= 2 * limits.max_siblings or shape.recorded >= _MOST_RECORDINGS:
            raise Uncapturable(
                "it has reached the limit on recording again: its inputs keep moving, or tensors "
                f"that are still alive keep lying in its way (max_siblings={limits.max_siblings})"
            )
        if siblings < limits.max_siblings:
            return False
        shape.copied_out |= {each.buffer for each in arena.live() if each.owner is shape.owner}
        return True
