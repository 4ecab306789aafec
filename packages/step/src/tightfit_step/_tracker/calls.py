"""Counts each call of a compiled graph towards its step, and refuses one that does not fit."""

import weakref
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import Any, NamedTuple, TypeVar

from tightfit_remat import BudgetError, format_size
from tightfit_step import _torch
from tightfit_step._backward.hooked_saving import sparing_weights
from tightfit_step._device.allocator import held_bytes
from tightfit_step._divide.graph import GraphCall, PlannedGraph, Slot
from tightfit_step._observe.hooks import Hooks
from tightfit_step._observe.parameters import (
    lingering_bytes,
    trained_positions,
)
from tightfit_step._tracker.accounts import Accounts, Arena
from tightfit_step._tracker.recording import Recording
from tightfit_step._tracker.reviews import Reviews

_Result = TypeVar("_Result")
LetGo = Callable[[], Callable[[], int] | None]
"""A weak reference to what has a waiting chain hold less, and returns the bytes that it frees."""


class Running(NamedTuple):
    """A step that `Tracker.run` has marked out."""

    frame: FrameType
    is_training: bool
    largest: Mapping[int, int] | None
    """For a side of the batch, the most that it may grow to in later steps."""
    modes: int
    """How many dispatch modes were on when it began."""


class Calls:
    """The running step, and the earlier forwards that wait for their backward."""

    def __init__(self, accounts: Accounts, reviews: Reviews, arena: Arena | None) -> None:
        self._accounts, self._reviews, self._arena = accounts, reviews, arena
        self.running: Running | None = None
        self.step, self.hooks = Recording(), Hooks()
        self.waiting: dict[weakref.ref[Any], GraphCall] = {}
        """The forwards whose backward has not begun, by their autograd nodes."""
        self._let_go: dict[weakref.ref[Any], LetGo] = {}
        self._crowded_by: dict[weakref.ref[Any], int] = {}
        """For those that had to let go: how many forwards there were, or 0 for an evaluation."""
        self.checkpointed: set[PlannedGraph] = set()
        """The graphs that have run inside a checkpoint, which will run them again in backward."""
        self._latest_calls: dict[PlannedGraph, GraphCall] = {}
        self._first_node: Callable[[], object] = lambda: None

    @property
    def is_evaluating(self) -> bool:
        return self.running is not None and not self.running.is_training

    def still_waiting(self) -> tuple[GraphCall, ...]:
        """Returns the waiting forwards, less those whose autograd graph has been dropped."""
        if self.waiting:
            self.waiting = {key: call for key, call in [*self.waiting.items()] if key()}
        return tuple(self.waiting.values())

    @property
    def has_calls(self) -> bool:
        """True if the running step has called a graph."""
        return bool(self.step.calls) and (self.running or self._first_node()) is not None

    def counted(
        self,
        compiled: Callable[..., _Result],
        graph: PlannedGraph,
        static: Collection[int],
        on_refusal: Callable[[BudgetError], None],
        on_node: Callable[[Any], None] | None,
    ) -> Callable[..., _Result]:
        """Returns `compiled` as a call that is counted, and refused if it does not fit."""
        leaves: list[int] = []  # the positions of the inputs that get a `.grad`

        def run(*inputs: Any) -> Any:
            if self._accounts.limit.is_given and _torch.saved_tensor_hooks():
                with sparing_weights(inputs):
                    return count(*inputs)
            return count(*inputs)

        def count(*inputs: Any) -> Any:
            if _torch.in_backward():  # A checkpoint outside the graph is repeating it.
                return compiled(*inputs)
            running = self.running
            is_part = running and running.is_training and not graph.is_whole
            if not (graph.needs_gradient or is_part):
                if gap := self._reviews.measurements.gap:
                    gap.note(graph.plan.peak)
                if self.is_evaluating and not graph.is_whole and not _torch.is_compiling():
                    self._check_beside_inputs(graph, inputs, on_refusal)
                return compiled(*inputs)
            if graph not in self._latest_calls:
                if _torch.is_compiling():  # DDP runs each bucket's graph to learn its shapes.
                    return compiled(*inputs)
                leaves[:] = trained_positions(inputs)
            if is_first := not (running or self.has_calls):
                self.step = Recording()
            hooked = list(filter(_torch.gradient_hooks, map(inputs.__getitem__, leaves)))
            try:
                call = self._enter(graph, inputs, static, hooked)
            except BudgetError as error:
                on_refusal(error)
                raise
            step = self.step
            is_paused = step.meter and step.meter.stop()  # The plan accounts for the graph.
            try:
                outputs, node = _torch.with_node(compiled, inputs)
            finally:
                if step.meter and is_paused:
                    step.meter.start()
            if step.is_walked:
                step.walker.exclude(outputs)
            if node:
                _torch.mark_planned(node)
                if on_node:
                    on_node(node)
                self.waiting[key := weakref.ref(node)] = call
                node.register_prehook(partial(self._begin_backward, key, not running))
                self._first_node = key if is_first else self._first_node
            return outputs

        return run

    def count_chain(self, step: PlannedGraph, node: Any, let_go: LetGo | None) -> None:
        """Counts a step that was planned as a chain, as if it were one whole graph."""
        if self.is_evaluating:
            self._accounts.note_evaluation(step.plan.peak)
            if gap := self._reviews.measurements.gap:
                gap.note(step.plan.peak)
        elif self.running:
            step = replace(step, hook_room=0)  # Its gradients reach autograd block by block.
            self.step.calls[:] = [call := GraphCall(step, (None, 0))]
            if node:
                # Torch's own nodes take no weak reference, but this hook lives as long as its node.
                def hook(_: object) -> None:
                    self._begin_backward(key, False, None)

                key: weakref.ref[Any] = weakref.ref(hook)
                self.waiting[key] = call
                self._let_go = {x: own for x, own in self._let_go.items() if x in self.waiting}
                self._let_go |= {key: let_go} if let_go else {}
                node.register_prehook(hook)

    def make_room(self) -> bool:
        """Has the chains that wait for their backward hold less. Returns False if none can."""
        has_freed, count = False, (len(self.waiting) + 1) * (not self.is_evaluating)
        self._crowded_by = {
            x: count for x in self.waiting if x in self._let_go or x in self._crowded_by
        }
        for key, call in list(self.waiting.items()):
            let_go = self._let_go.pop(key, lambda: None)()
            if freed := let_go() if let_go else 0:
                plan, has_freed = call.graph.plan, True
                plan = replace(plan, peak=plan.peak - freed, held=plan.held - freed)
                self.waiting[key] = call._replace(graph=replace(call.graph, plan=plan))
        return has_freed

    def slot(self, key: Hashable) -> Slot:
        """Returns the slot of the next call of the graph of this key."""
        if key in self._reviews.tied or _torch.packs_saved_tensors():
            return key, 0
        is_counting = self.running or self.has_calls
        return key, self.step.counts.get(key, 0) + 1 if is_counting else 1

    def _check_beside_inputs(
        self, graph: PlannedGraph, inputs: Sequence[Any], on_refusal: Callable[[BudgetError], None]
    ) -> None:
        """Checks one graph of a call without gradients, with what the call has made for it."""
        accounts, memory, peak = self._accounts, self._accounts.memory, graph.plan.peak
        given = [x for x in _torch.dense_parts(inputs) if not _torch.is_static(x)]
        made = sum({x.untyped_storage(): x.nbytes for x in memory.note_outside([], given)}.values())
        accounts.note_evaluation(peak + made)
        most = accounts.room(is_training=False).most
        if most is None or not peak <= most < peak + made:
            return
        if memory.is_card:  # What the card held before the call is counted already.
            made = min(made, held_bytes(memory.device) - memory.existing_bytes())
        if peak + made > most:
            cause = f"After a graph break, a graph's inputs take {format_size(made)} beside it."
            error = accounts.restated(BudgetError(peak + made, most, causes=(cause,)), False)
            on_refusal(error)
            raise error

    def _enter(
        self, graph: PlannedGraph, inputs: Sequence[Any], static: Collection[int], hooked: list[Any]
    ) -> GraphCall:
        """Records a call before its forward. Raises if it cannot fit beside what is held."""
        accounts = self._accounts
        step, running, memory = self.step, self.running, accounts.memory
        known = self._latest_calls.get(graph)
        if known is None:
            overhead = accounts.division.overhead | graph.overhead
            accounts.division = replace(accounts.division, overhead=overhead)
            # A meter cannot start inside a mode that the step has turned on, which ends first.
            may_measure = running and not step.meter and _torch.modes() == running.modes
            if may_measure and accounts.limit.is_given and not graph.is_whole:
                step.measure()
        elif not accounts.latest.calls:  # One graph may serve several layers.
            memory.note_inputs(inputs, [x for i, x in enumerate(inputs) if i in static])
        if not step.calls:
            memory.engines.steps += 1
            if self.checkpointed:
                self.checkpointed &= {call.graph for call in accounts.reading.waiting}
            if self._arena:
                self._arena.begin_step(self._room_for_arena())
        memory.engines.note(inputs)
        hooks, lingering = (
            self.hooks.bytes(hooked) if hooked else 0,
            known.lingering if known else 0,
        )
        self._reviews.must_walk |= known is None or hooks != known.hooks
        if not graph.is_whole and (self._reviews.must_walk or step.is_walked):
            if step.repeats_weights(graph, inputs):
                self._reviews.tied.add(graph.key)
            step.walk_to(graph, inputs, static)
            use = accounts.division.shares.planned_for.room.use
            lingering = max(
                lingering, lingering_bytes(inputs, graph.dropped, use, step.walker.leaves)
            )
        call = GraphCall(graph, self.slot(graph.key), lingering, hooks)
        most = accounts.division.room.most
        if most is not None and step.held + call.peak > most:
            accounts.division = accounts.division.after_refusal([*step.calls, call])
            self.step = Recording()
            self._reviews.forget()
            raise accounts.restated(step.refusal(call, most), not self.is_evaluating)
        step.add(call)
        self._latest_calls[graph] = call
        if not call.slot[1] and _torch.packs_saved_tensors():
            self.checkpointed.add(graph)
        return call

    def _room_for_arena(self) -> int | None:
        accounts = self._accounts
        if (budget := accounts.division.room.most or accounts.latest.budget) is None:
            return None
        return max(1, budget - accounts.latest.uncompiled - accounts.division.overhead.workspace)

    def _begin_backward(self, key: weakref.ref[Any], ends_step: bool, _: object) -> None:
        accounts = self._accounts
        self.waiting.pop(key, None)
        if (count := self._crowded_by.pop(key, None)) is not None:
            accounts.leave_room(count)
        if accounts.cap.card is not None:
            accounts.cap.hold_in_backward()
        if ends_step:
            step = self.step
            if not self.running:
                self.step = Recording()
            self._reviews.end(step, ())
