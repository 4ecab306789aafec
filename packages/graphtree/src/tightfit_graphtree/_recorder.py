"""Keeps the arenas of a tree, and adds recordings to it within its limits."""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from tightfit_graphtree._arena import Arena
from tightfit_graphtree._arguments import Arguments
from tightfit_graphtree._cpu import Cpu
from tightfit_graphtree._cuda import Cuda
from tightfit_graphtree._graph import Graph, Variant
from tightfit_graphtree._layout import MOST_REBUILDS, Hint, NoRoom, Planner, is_wasteful
from tightfit_graphtree._packing import merged
from tightfit_graphtree._recording import Recording
from tightfit_graphtree._staging import Residents, stage
from tightfit_graphtree._step import Step
from tightfit_graphtree._trace import Trace, Uncapturable

_MOST_RECORDINGS = 512  # of one shape: a block may be called once for each layer of a model
_MOST_TRIES_FOR_ROOM = 4
_MOST_MOVES = 3  # after which a parameter must stay put for a step before it is read in place


@dataclass(frozen=True)
class Limits:
    max_bytes: int | None
    max_shapes: int
    max_siblings: int


class Recorder:
    def __init__(self) -> None:
        self.arenas: dict[torch.device, Arena] = {}
        self.graphs = weakref.WeakSet[Graph]()
        self.count = 0
        self._residents = Residents()

    def recordings(self) -> Iterator[Recording]:
        for graph in list(self.graphs):
            for variant in graph.variants.values():
                yield from variant.recordings

    def in_arena(self, tensor: torch.Tensor) -> bool:
        arena = self.arenas.get(tensor.device)
        return arena is not None and arena.lease_of(tensor) is not None

    def note(self, variant: Variant, arguments: Arguments, step: Step) -> None:
        """Learns from a call that no recording admitted."""
        current = [each for each in variant.recordings if not each.is_stale()]
        variant.moves += len(current) < len(variant.recordings)
        variant.recordings = current
        self._residents.note(arguments, step.number)

    def record(
        self,
        graph: Graph,
        variant: Variant,
        arguments: Arguments,
        step: Step,
        hint: Hint | None,
        limits: Limits,
    ) -> Recording:
        """Raises `Uncapturable` if this call cannot be recorded."""
        forecast = [hint.trace] if hint else self._forecast(variant, limits)
        trace = forecast[0]
        arena = self._arena(trace.device)
        crowded = self._check_limits(variant, arena, step, limits)

        def stays(tensor: torch.Tensor) -> bool:
            if arena.lease_of(tensor) is not None:
                return not crowded
            is_settled = not crowded and variant.moves < _MOST_MOVES
            return self._residents.stays(tensor, step.number, trust_parameters=is_settled)

        staging = stage(arguments, trace, stays)
        recorded = merged(
            span for each in self.recordings() if each.arena is arena for span in each.writes
        )
        fixed = weakref.WeakSet(arguments.values[at].untyped_storage() for at in staging.fixed)
        planner = Planner(
            arena,
            step.number,
            limits.max_bytes,
            recorded,
            stays_put=lambda storage: storage in fixed or self._residents.is_parameter(storage),
            rebuild=lambda: self._rebuild(arena, step),
        )
        try:
            layout, hints = planner.lay_out(arguments, staging, forecast, hint)
        except NoRoom as error:
            variant.cramped += 1
            if variant.cramped >= _MOST_TRIES_FOR_ROOM:
                variant.objection = str(error)
            raise
        try:
            recording = Recording(graph, trace, arguments, staging, layout, arena)
        except Exception as error:
            summary = f"its capture failed with {type(error).__name__}: {error}".splitlines()[0]
            variant.objection = str(error) if isinstance(error, Uncapturable) else summary
            raise Uncapturable(variant.objection) from None
        if hint is None:
            step.hints = hints
        self.count += 1
        recording.number, recording.parent = self.count, step.parent
        variant.recorded += 1
        variant.recordings.append(recording)
        return recording

    def compact(self, step: Step) -> None:
        """Between steps, replaces an idle arena whose segments fit its recordings badly."""
        for arena in self.arenas.values():
            nbytes = arena.nbytes
            misfit = 0 < nbytes < arena.ideal or is_wasteful(nbytes, arena.ideal)
            if misfit and arena.rebuilds < MOST_REBUILDS and not arena.live():
                self._rebuild(arena, step)

    def clear(self) -> None:
        for graph in list(self.graphs):
            graph.variants.clear()
        for arena in self.arenas.values():
            arena.clear()
        self.arenas.clear()
        self.count, self._residents = 0, Residents()

    def _arena(self, device: torch.device) -> Arena:
        if device not in self.arenas:
            self.arenas[device] = Arena(Cuda(device) if device.type == "cuda" else Cpu())
        return self.arenas[device]

    def _rebuild(self, arena: Arena, step: Step) -> None:
        for graph in list(self.graphs):
            for variant in graph.variants.values():
                variant.recordings = [r for r in variant.recordings if r.arena is not arena]
        arena.clear()
        arena.rebuilds += 1
        step.hints = []

    def _forecast(self, variant: Variant, limits: Limits) -> list[Trace]:
        traces = variant.forecast()
        if limits.max_bytes is None:
            traces = [each for each in traces if each.objection is None]
        elif any(each.opaque for each in traces):
            variant.objection = (
                "its step has an opaque callable, whose memory cannot be kept under a limit"
            )
            raise Uncapturable(variant.objection)
        return [each for each in traces if each.device == traces[0].device]

    def _check_limits(self, variant: Variant, arena: Arena, step: Step, limits: Limits) -> bool:
        """Whether siblings are used up, so that this one must depend on less than they do."""
        siblings = sum(each.parent == step.parent for each in variant.recordings)
        if siblings >= 2 * limits.max_siblings or variant.recorded >= _MOST_RECORDINGS:
            raise Uncapturable(
                "it has reached the limit on recording again: its inputs keep moving, or tensors "
                f"that are still alive keep lying in its way (max_siblings={limits.max_siblings})"
            )
        if siblings < limits.max_siblings:
            return False
        variant.copied_out |= {each.buffer for each in arena.live() if each.owner is variant.owner}
        return True
