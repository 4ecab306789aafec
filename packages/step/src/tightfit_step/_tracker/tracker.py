"""Knows where each step begins and ends, and owns all that changes from one step to the next.

The observers read the process, and the functions of `_divide` decide. This joins the two.
"""

import math
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch.optim import Optimizer

from tightfit_remat import Aim, BudgetError, format_size
from tightfit_step import _torch
from tightfit_step._backward.backwards import Backward, observe_backwards
from tightfit_step._backward.data_writes import watch_data_writes
from tightfit_step._backward.hooked_saving import sparing_weights
from tightfit_step._backward.in_backward.handle import unwrapped
from tightfit_step._budget import Budget, Overhead
from tightfit_step._device.allocator import Cap, allocator_figures, expand_segments, keep_allocator
from tightfit_step._device.devices import Devices
from tightfit_step._divide.division import Division, Totals, uncompiled_cause
from tightfit_step._divide.graph import GraphCall, PlannedGraph, Slot
from tightfit_step._divide.limit import Limit, Reading, without_gradients
from tightfit_step._divide.room import PlannedFor, Room
from tightfit_step._divide.trace import SeenStep, Stretch
from tightfit_step._observe.gap import OPEN_GAPS, Gap
from tightfit_step._observe.hooks import Hooks
from tightfit_step._observe.job_memory import JobMemory
from tightfit_step._observe.optimizers import update_bytes, watch_updates
from tightfit_step._observe.outside import Outside
from tightfit_step._observe.parameters import (
    GraphInputs,
    lingering_bytes,
    read_inputs,
    trained_positions,
)
from tightfit_step._patches import release_patches
from tightfit_step._tracker.figures import Figures
from tightfit_step._tracker.measurements import Measurements
from tightfit_step._tracker.recording import Recording
from tightfit_step._tracker.surroundings import Surroundings

_Result = TypeVar("_Result")
_WORTH_A_WARNING = 0.25
"""The share of the peak that uncompiled code may hold before the user is told."""


class Arena(Protocol):
    """A runtime that holds the step's memory between steps too."""

    def arena_bytes(self) -> int: ...

    def begin_step(self, room: int | None) -> None:
        """Takes, before a step's first graph, the most that it may hold for the graphs."""


class Largest(dict[int, int]):
    """For a side of the batch, the most that it may grow to, with how that is known."""

    def __init__(self, sides: Mapping[int, int], cause: str, is_certain: bool = True) -> None:
        super().__init__(sides)
        self.cause, self.is_certain = cause, is_certain


class Running(NamedTuple):
    """A step that `Tracker.run` has marked out."""

    frame: FrameType
    is_training: bool
    largest: Mapping[int, int] | None
    """For a side of the batch, the most that it may grow to in later steps."""
    modes: int
    """How many dispatch modes were on when it began."""


class Tracker:
    """Holds one budget or total over a job. `reserve` is what `auto` leaves free.

    A step is one call of `run`. Outside `run`, it lasts from a forward until any backward, or
    until its autograd graph is dropped.
    """

    def __init__(self, budget: Budget | None, reserve: int = 0, arena: Arena | None = None) -> None:
        self._reserve, self._arena = reserve, arena
        self._limit, self._division = Limit.of(budget, arena is not None), Division(budget)
        self._memory, self._hooks = JobMemory(arena.arena_bytes if arena else None), Hooks()
        self._lock, self._cap, self._is_open = threading.RLock(), Cap(), False
        self._read_devices: set[torch.device] = set()
        self._latest_devices: Devices | None = None
        self._said: set[str] = set()
        self._is_in_place = self._must_check_update = False

        # The running step.
        self.running: Running | None = None
        self._step, self._reading, self._reserved = Recording(), Reading(), 0
        self._began_with: Reading | None = None
        self._first_node: Callable[[], object] = lambda: None
        self._evaluation = Reading()
        """What the job held as the latest call without gradients began."""

        # What earlier steps have shown.
        self._latest = Totals(budget=self._limit.step)
        self._totals: dict[tuple[Room, tuple[GraphCall, ...]], Totals] = {}
        self._latest_calls: dict[PlannedGraph, GraphCall] = {}
        self._tied: set[Hashable] = set()
        """The keys of the graphs whose calls all run one plan."""
        self._checkpointed: set[PlannedGraph] = set()
        """The graphs that have run inside a checkpoint, which will run them again in backward."""
        self._waiting: dict[weakref.ref[Any], GraphCall] = {}
        """The forwards whose backward has not begun, by their autograd nodes."""
        self._measurements, self._surroundings = Measurements(), Surroundings()
        self._must_walk, self._has_paths = True, False

    def adopt(
        self, model: object = None, optimizer: object = None, *, is_in_place: bool = False
    ) -> None:
        """Starts watching the process, and counts the model and the optimizers as the job's.

        `optimizer` is one, or a list. If the model `is_in_place`, a total covers any use of it.
        """
        self._is_open, self._is_in_place = True, self._is_in_place or is_in_place
        watch_data_writes(self)
        if self._limit.is_given:
            observe_backwards(self)
        if self._limit.is_whole_device:
            watch_updates(self)
        if self._limit.is_given and self._memory.is_card:  # Its plans count on that.
            keep_allocator(self)
            expand_segments(self._memory.device)
        if isinstance(model, torch.nn.Module):
            self._memory.note_model(model)
        several = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
        for each in several if optimizer is not None else ():
            self._memory.name_optimizer(unwrapped(each, "optimizer="))
            self._limit = replace(self._limit, is_strict=self._limit.is_whole_device)
            self._began_with = None

    def close(self) -> None:
        """Undoes every hook and patch that only this job needs. A later step installs them anew."""
        self._is_open = False
        self._measurements.close_gap()
        self._cap.lift()
        self._hooks.restore()
        release_patches(self)

    # Before and while a graph is planned.

    @property
    def has_calls(self) -> bool:
        """True if the running step has called a graph."""
        return bool(self._step.calls) and (self.running or self._first_node()) is not None

    @property
    def has_stepped(self) -> bool:
        return bool(self._latest.calls)

    def note(self, inputs: Sequence[Any], is_whole: bool) -> GraphInputs:
        """Takes in the real inputs of a graph that is about to be planned, and describes them."""
        # Inside a step, some inputs are the step's own values.
        self._memory.note_inputs(inputs, [x for x in inputs if is_whole or _torch.is_static(x)])
        self._memory.engines.note(inputs)
        if torch.is_grad_enabled() and not _torch.in_backward():
            self._read_again()
        room = self._division.room if is_whole else self._division.shares.planned_for.room
        return read_inputs(inputs, room.use)

    def note_held(self, tensors: object) -> None:
        """Counts tensors that the script may still hold in the next step."""
        self._memory.note_results(tensors)

    @contextmanager
    def reserving(self, size: int) -> Iterator[None]:
        """Has the graphs that are planned inside leave this much free, if their floor allows."""
        self._reserved = size
        try:
            yield
        finally:
            self._reserved = 0

    def prepare(self, devices: Devices) -> None:
        """Reads the room again, for a step on these devices. Raises if the update cannot fit."""
        keep_allocator(self)
        if self._limit.is_whole_device and devices is not self._latest_devices:
            self._reach(devices)
        if self._is_evaluating:
            self._evaluation = self._read(self._evaluation.waiting)
        else:
            self._read_again()
            self._check_update()

    @property
    def room(self) -> Room:
        """The memory that the running call may use, with or without gradients."""
        if self._is_evaluating:
            return self._limit.room_without_gradients(self._evaluation, self._latest.budget)
        return self._division.room

    def room_without_backward(self, is_whole: bool) -> Room:
        """Returns the room of a graph that has no backward, in any kind of call."""
        return self.room if is_whole else self.room.halved()

    def taking(self, leaves: Sequence[torch.Tensor]) -> int:
        """Returns the most that hooks and an update in backward take for one leaf's gradient."""
        hooked = list(filter(_torch.gradient_hooks, leaves))
        updates = update_bytes(leaves) if self.room.use.stepped else ()
        return max(updates, default=0) + (self._hooks.bytes(hooked) if hooked else 0)

    def aim(self, key: Hashable, devices: Devices, overhead: Overhead, *, is_whole: bool) -> Aim:
        """Returns how much memory to plan the graph of this key for, for its next call."""
        if self._limit.is_given:
            self.prepare(devices)
        if self._is_evaluating:  # The call has turned gradients on for a part of itself.
            self._read_again()
        division = self._division
        return division.whole_aim(overhead) if is_whole else division.aim(self._slot(key))

    def ceiling(self, is_whole: bool) -> float:
        """Returns the peak up to which a graph may be planned for larger sizes than it has now."""
        room = self._division.room
        if room.most is None or is_whole:
            return math.inf if room.most is None else room.most
        is_alone = sum(call.graph.needs_gradient for call in self._latest.calls) == 1
        left = (room.aim - self._step.held * self.has_calls) * self._division.may_round_up
        return left if is_alone else left / 2  # Half is left for the graphs that may follow.

    def restated(self, error: BudgetError, *, is_evaluation: bool = False) -> BudgetError:
        """Returns the refusal of a graph in terms of the limit that the user gave.

        `is_evaluation` says that it is for a call without gradients that has already returned.
        """
        limit, is_training = self._limit, not (is_evaluation or self._is_evaluating)
        reading = self._reading if is_training else without_gradients(self._evaluation)
        return limit.restated(
            limit.advised(error, reading, self._memory.batch, is_training), reading
        )

    def refuse_largest(self, error: BudgetError) -> None:
        """Raises for the largest batch, which does not fit. Warns if that batch may never come."""
        largest = self.running.largest if self.running else None
        if isinstance(largest, Largest):
            error = replace(error, causes=(largest.cause, *error.causes))
            if not largest.is_certain:
                text = str(self.restated(error)).rpartition("\n")[0]
                self._warn_once("largest", f"A later batch may be refused. {text}")
                return
        raise error

    def register(self, graph: PlannedGraph) -> PlannedGraph:
        """Returns a graph that has just been planned, with what it was planned for."""
        division, plan = self._division, graph.plan
        if not graph.needs_gradient:
            room, peak = self.room_without_backward(graph.is_whole), graph.overhead.gross(plan.peak)
            if (
                self._is_evaluating
                and self._limit.total is None
                and peak > (self._limit.step or peak)
            ):
                self._warn_once(
                    "evaluation",
                    f"A call without gradients may hold {format_size(peak, round_up=True)}, which "
                    f"is over the budget of {format_size(self._limit.step or 0)}. Give it a "
                    "smaller batch, or have it return less.",
                )
            return replace(graph, planned_for=PlannedFor(room, peak))
        if graph.is_tied:
            self._tied.add(graph.key)
        if not graph.is_whole:
            aim = division.aim(self._slot(graph.key))
            return replace(graph, planned_for=division.shares.planned_for, aim=aim)
        peak, is_fastest = graph.overhead.gross(plan.peak), plan.cost <= plan.options[0].cost
        return replace(graph, planned_for=PlannedFor(division.room, peak, is_fastest))

    # Running a step.

    def run(
        self,
        call: Callable[..., _Result],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        largest: Mapping[int, int] | None = None,
    ) -> _Result:
        """Makes the call as one step. Threads take turns, and a call inside it is a part of it."""
        with self._lock:
            if self.running:
                return call(*args, **kwargs)
            is_training, result = torch.is_grad_enabled(), None
            if is_training and self._measurements.gap:
                self._measurements.close_gap()
            if OPEN_GAPS:
                with ExitStack() as stack:
                    for gap in list(OPEN_GAPS):
                        stack.enter_context(gap.paused(gap is self._measurements.gap))
                    return self.run(call, args, kwargs, largest)
            self.running = Running(sys._getframe(), is_training, largest, _torch.modes())
            self._step = step = Recording((args, kwargs))
            first_node = _torch.next_node_id()
            try:
                self._begin((args, kwargs))
                if is_training and self._measurements.is_due and self._limit.is_given:
                    step.measure()
                try:
                    result = call(*args, **kwargs)
                finally:
                    for meter in filter(None, (self._step.meter, step.meter)):
                        meter.stop()  # A refusal that the script caught has begun a new recording.
                has_calls = bool(self._step.calls)
                self._end(result)
                made = self._memory.note_results(result)
                if has_calls and self._limit.is_given:
                    self._note_returned(range(first_node, _torch.next_node_id()), made)
            finally:
                self.running, self._step = None, Recording()
                if self._cap.card is not None:
                    self._cap.end_forward(result)
            return result

    def is_current(self, graph: PlannedGraph) -> bool:
        """True if the next call of this graph should run this plan."""
        if not graph.needs_gradient:  # As a part of a training step it is counted as it is.
            is_alone = self._is_evaluating or (self.running and graph.is_whole)
            if not (is_alone and graph.planned_for):
                return True
            return graph.planned_for.still_fits(self.room_without_backward(graph.is_whole))
        if _torch.in_backward():  # A checkpoint must repeat the very plan that its forward ran.
            is_repeat = self._checkpointed and graph.planned_for and _torch.packs_saved_tensors()
            return graph in self._checkpointed or not is_repeat
        if not (self.running or self.has_calls):
            self._begin(())
            self._cap.release("forward")
        return self._division.serves(graph, (None, 0) if graph.is_whole else self._slot(graph.key))

    def why_not(self, graph: PlannedGraph) -> str:
        """Returns, in the user's words, why a plan is not current."""
        if not graph.needs_gradient:
            return f"the call now has {format_size(self.room.aim)}"
        return self._division.why_not(graph)

    def counted(
        self,
        compiled: Callable[..., _Result],
        graph: PlannedGraph,
        *,
        static: Collection[int] = (),
        on_refusal: Callable[[BudgetError], None] = lambda _: None,
        on_node: Callable[[Any], None] | None = None,
    ) -> Callable[..., _Result]:
        """Returns `compiled` as a call that is counted, and refused if it does not fit.

        `static` are the positions of the inputs that outlast the step. `on_node` is given the
        autograd node of each call.
        """
        leaves: list[int] = []  # the positions of the inputs that get a `.grad`

        def run(*inputs: Any) -> Any:
            if self._limit.is_given and _torch.saved_tensor_hooks():
                with sparing_weights(inputs):
                    return count(*inputs)
            return count(*inputs)

        def count(*inputs: Any) -> Any:
            if _torch.in_backward():  # A checkpoint outside the graph is repeating it.
                return compiled(*inputs)
            running = self.running
            is_part = running and running.is_training and not graph.is_whole
            if not (graph.needs_gradient or is_part):
                if gap := self._measurements.gap:
                    gap.note(graph.plan.peak)
                return compiled(*inputs)
            if graph not in self._latest_calls:
                if _torch.is_compiling():  # DDP runs each bucket's graph to learn its shapes.
                    return compiled(*inputs)
                leaves[:] = trained_positions(inputs)
            if is_first := not (running or self.has_calls):
                self._step = Recording()
            hooked = list(filter(_torch.gradient_hooks, map(inputs.__getitem__, leaves)))
            try:
                call = self._enter(graph, inputs, static, hooked)
            except BudgetError as error:
                on_refusal(error)
                raise
            step = self._step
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
                self._waiting[key := weakref.ref(node)] = call
                node.register_prehook(partial(self._begin_backward, key, not running))
                self._first_node = key if is_first else self._first_node
            return outputs

        return run

    def count_chain(self, step: PlannedGraph, node: Any) -> None:
        """Counts a step that was planned as a chain, as if it were one whole graph.

        `node` is the autograd node that its backward reaches first, if it has one.
        """
        if self._is_evaluating and (gap := self._measurements.gap):
            gap.note(step.plan.peak)
        if self.running and self.running.is_training:
            self._step.calls[:] = [call := GraphCall(step, (None, 0))]
            if node:
                # Torch's own nodes take no weak reference, but this hook lives as long as its node.
                def hook(_: object) -> None:
                    self._begin_backward(key, False, None)

                key: weakref.ref[Any] = weakref.ref(hook)
                self._waiting[key] = call
                node.register_prehook(hook)

    def open_gap(self) -> Gap | None:
        """Starts measuring the modules before a chain's backward, unless a total does that."""
        return None if self._limit.is_whole_device else self._measurements.open_gap()

    def figures(self) -> Figures:
        limit, memory, latest, room = self._limit, self._memory, self._latest, self._division.room
        budget, total = latest.budget, limit.total
        if limit.is_whole_device and room.most is not None:
            budget = max(room.aim, min(latest.peak, room.most))
        margin = limit.margin.of(total) if total else 0
        return Figures(
            calls=tuple(call.graph for call in latest.calls),
            budget=budget,
            room=room.most,
            peak=latest.peak,
            uncompiled=latest.uncompiled,
            hooks=max((call.hooks for call in latest.calls), default=0),
            is_settled=self._division.keeps(latest.calls),
            footprint=replace(self._reading.footprint, total=total, margin=margin),
            engine=memory.engines.bytes,
            parameters=memory.parameters.bytes,
            trained=memory.parameters.trained_bytes,
            **allocator_figures(memory.device) if memory.is_card else {},
        )

    def before_backward(self, backward: Backward) -> None:
        """Checks what the script has added to the step, as it starts any backward."""
        if self.running:
            return
        if self._cap.card is not None:  # A backward that raises runs none of autograd's callbacks.
            backward.at_end.callback(self._cap.release, "backward")
        around, limit = self._surroundings, self._limit
        may_bypass = self._is_in_place and limit.is_whole_device
        if not (around.step.nodes or may_bypass):
            return
        outside = Outside(backward.roots, around.step.nodes)
        if not (outside.reaches_step or (may_bypass and self._memory.owns(outside.leaves))):
            return
        try:
            if around.step.gap:
                around.step.gap.close()
            if (outside.nodes or around.step.gap) and limit.is_whole_device:
                self._check_outside(outside, backward)
            if outside.reaches_step and (backward.keeps_graph or around.step.backwards):
                self._began_with = None
                around.check_retained(backward.keeps_graph, self._division.room)
        except BudgetError as error:
            raise self.restated(error) from None

    def before_update(self, optimizer: Optimizer) -> None:
        """Counts and checks an optimizer. Under a total it is called before every `step()`."""
        is_new = not self._memory.knows(optimizer)
        is_due = is_new or self._must_check_update or not optimizer.state
        if self._memory.note_optimizer(optimizer) and is_due and not _torch.in_backward():
            if self._memory.is_card:
                self._memory.read_card()
            self._reading = self._memory.read()
            self._check_update()
            self._must_check_update = False

    def begin_update(self, optimizer: Optimizer, has_closure: bool) -> list[Callable[[], object]]:
        """Caps and measures an update of this job's. Returns what undoes that if it raises."""
        if not self._memory.knows(optimizer) or _torch.in_backward():
            return []
        undo = [None if has_closure else self._memory.measure_update(optimizer)]
        if self._cap.card is not None:
            self._cap.hold("update")
            undo.append(partial(self._cap.release, "update"))
        return list(filter(None, undo))

    def after_update(self, optimizer: Optimizer) -> None:
        self._cap.release("update")
        self._must_check_update |= self._memory.note_update(optimizer)

    @property
    def _is_evaluating(self) -> bool:
        return self.running is not None and not self.running.is_training

    def _begin(self, arguments: object) -> None:
        """Reads the room of a call. For a training step, it finds the shares that suit that."""
        if not self._is_open:
            self.adopt()
        self._memory.note_arguments(arguments)
        if self._limit.is_whole_device and self._memory.is_card:
            self._memory.read_card()
            self._cap.hold("forward")
        if self._waiting:
            self._waiting = {key: call for key, call in [*self._waiting.items()] if key()}
        reading = self._read(tuple(self._waiting.values()))
        if self._is_evaluating:
            self._evaluation = reading
            return
        self._reading = reading
        if reading != self._began_with:
            self._began_with = reading
            self._division = self._division.in_room(self._room())
            self._must_walk |= not self._division.shares.planned_for.peak

    def _read(self, waiting: tuple[GraphCall, ...]) -> Reading:
        latest = sum(call.graph.plan.held for call in self._latest.calls) if waiting else 0
        return self._memory.read(waiting, latest)

    def _read_again(self) -> None:
        self._reading, self._began_with = self._read(self._reading.waiting), None
        self._division = self._division.corrected(self._room(self._reserved))

    def _room(self, reserved: int = 0) -> Room:
        """Returns the room of a training step, less what the script is known to add to it."""
        if (room := self._limit.room(self._reading)).most is None:
            return room
        reserved += self._surroundings.reserved(room, self._memory.argument_bytes)
        return room._replace(reserved=room.reserved + reserved)

    def _note_returned(self, nodes: range, results: list[torch.Tensor]) -> None:
        """Readies the check of what follows a training step. The first step's is measured."""
        around, memory = self._surroundings, self._memory
        step = around.note_returned(nodes, self._latest, memory.argument_bytes)
        wide = [x for x in results if x.dim() and x.requires_grad and x.device == memory.device]
        if wide and self._limit.is_whole_device:  # Little follows a call that returns only a loss.
            step.results.add(None, wide)
            step.result_bytes = step.results.bytes().total()
            last = next(reversed(self._waiting), None)
            if last and last() and not (around.has_measured or self._measurements.gap):
                step.gap = self._measurements.open_gap()
                weakref.finalize(last(), step.gap.close)  # The backward may never come.

    def _check_outside(self, outside: Outside, backward: Backward) -> None:
        """Raises if the code outside the step is known not to fit, and measures it if it is new."""
        around, memory, reaches = self._surroundings, self._memory, outside.reaches_step
        saved = memory.note_outside(*outside.saved())
        if not reaches:
            memory.note_whole_model()
            self._read_again()
        if (most := self._division.room.most) is None:
            return
        if reaches:  # By now the script has mostly dropped the results of the step before.
            own = around.step.results.bytes().total()
            most += max(self._reading.footprint.batch + own - memory.batch_bytes(), 0)
        if meter := around.check_outside(outside, saved, most):
            self._began_with = None

            def note(error: object, *_: object) -> None:
                if error is None:
                    around.note_outside(reaches, meter, most)

            backward.at_end.push(note)

    def _reach(self, devices: Devices) -> None:
        """Takes in the devices of a graph, once the libraries that it needs have started."""
        memory, self._latest_devices = self._memory, devices
        memory.note_libraries(devices.started)
        if not devices.each <= self._read_devices:
            self._read_devices |= devices.each
            held = memory.device, memory.is_card, memory.existing_bytes()
            self._limit = limit = devices.limit(self._limit, self._reserve, *held)
            if limit.total and memory.is_card and not limit.is_auto:
                self._cap.release("forward")
                self._cap = Cap(memory.device, limit.total)
                self._cap.hold("forward")

    def _check_update(self) -> None:
        if error := self._limit.update_refusal(self._reading):
            if self._limit.is_strict:
                raise error
            self._warn_once("update", str(error).rpartition("\n")[0])

    def _slot(self, key: Hashable) -> Slot:
        """Returns the slot of the next call of the graph of this key."""
        if key in self._tied or _torch.packs_saved_tensors():
            return key, 0
        is_counting = self.running or self.has_calls
        return key, self._step.counts.get(key, 0) + 1 if is_counting else 1

    def _enter(
        self, graph: PlannedGraph, inputs: Sequence[Any], static: Collection[int], hooked: list[Any]
    ) -> GraphCall:
        """Records a call before its forward. Raises if it cannot fit beside what is held."""
        step, running, memory = self._step, self.running, self._memory
        known = self._latest_calls.get(graph)
        if known is None:
            overhead = self._division.overhead | graph.overhead
            self._division = replace(self._division, overhead=overhead)
            # A meter cannot start inside a mode that the step has turned on, which ends first.
            may_measure = running and not step.meter and _torch.modes() == running.modes
            if may_measure and self._limit.is_given and not graph.is_whole:
                step.measure()
        elif not self._latest.calls:  # One graph may serve several layers.
            memory.note_inputs(inputs, [x for i, x in enumerate(inputs) if i in static])
        if not step.calls:
            memory.engines.steps += 1
            if self._checkpointed:
                self._checkpointed &= {call.graph for call in self._reading.waiting}
            if self._arena:
                self._arena.begin_step(self._room_for_arena())
        memory.engines.note(inputs)
        hooks, lingering = (
            self._hooks.bytes(hooked) if hooked else 0,
            known.lingering if known else 0,
        )
        self._must_walk |= known is None or hooks != known.hooks
        if not graph.is_whole and (self._must_walk or step.is_walked):
            if step.repeats_weights(graph, inputs):
                self._tied.add(graph.key)
            step.walk_to(graph, inputs, static)
            use = self._division.shares.planned_for.room.use
            lingering = max(
                lingering, lingering_bytes(inputs, graph.dropped, use, step.walker.leaves)
            )
        call = GraphCall(graph, self._slot(graph.key), lingering, hooks)
        most = self._division.room.most
        if most is not None and step.held + call.peak > most:
            self._division = self._division.after_refusal([*step.calls, call])
            self._step, self._totals, self._must_walk = Recording(), {}, True
            raise self.restated(step.refusal(call, most))
        step.add(call)
        self._latest_calls[graph] = call
        if not call.slot[1] and _torch.packs_saved_tensors():
            self._checkpointed.add(graph)
        return call

    def _room_for_arena(self) -> int | None:
        if (budget := self._division.room.most or self._latest.budget) is None:
            return None
        return max(1, budget - self._latest.uncompiled - self._division.overhead.workspace)

    def _begin_backward(self, key: weakref.ref[Any], ends_step: bool, _: object) -> None:
        self._waiting.pop(key, None)
        if self._cap.card is not None:
            self._cap.hold_in_backward()
        if ends_step:
            self._end(())

    def _end(self, results: object) -> None:
        """Settles a step after its last forward, and before any backward."""
        step, calls = self._step, tuple(self._step.calls)
        if not self.running:
            self._step = Recording()
        if calls and calls[0].graph.is_whole:
            self._must_walk = False
            if calls[:1] != self._latest.calls:
                self._publish(self._division.alone(calls[0]))
        elif calls and not step.is_walked:
            # The last step had no uncompiled code. If this is another path, the next ones look.
            self._has_paths |= (self._division.shares.planned_for.room, calls) not in self._totals
            self._must_walk = self._has_paths
            self._review(SeenStep(calls, (Stretch(),) * (len(calls) + 1)))
        else:
            self._end_walked(step, step.seen(results, self._tied))

    def _end_walked(self, step: Recording, seen: SeenStep) -> None:
        if not seen.outside and not any(call.graph.needs_gradient for call in seen.calls):
            return
        # Uncompiled code may grow with no graph changing, so it is read again in every step.
        self._must_walk = seen.outside > 0 or self._has_paths
        self._measurements.note(step, seen, partial(self._review_after_backward, seen))
        self._review(seen)
        if step.meter and seen.stretches[-1].scratch:  # Its autograd nodes will close the gap.
            step.walker.gap = self._measurements.open_gap()

    def _review(self, seen: SeenStep) -> None:
        """Divides the room anew, if the step is new or its uncompiled code has grown."""
        seen = self._measurements.applied(seen)
        known = self._totals.get((self._division.shares.planned_for.room, seen.calls))
        if known is not None and seen.outside <= known.outside:
            self._latest = known
            return
        if known is None:
            self._read_again()
        key = self._division.shares.planned_for.room, seen.calls
        try:
            self._division, totals = self._division.after(seen)
        except BudgetError as error:
            self._totals.pop(key, None)
            self._must_walk = True
            raise self.restated(error) from None
        self._totals[key] = totals
        self._must_walk |= not self._division.keeps(seen.calls)
        self._publish(totals)
        if self._limit.is_given and totals.uncompiled > _WORTH_A_WARNING * totals.peak:
            warnings.warn(uncompiled_cause(totals.uncompiled)[0], stacklevel=1)

    def _review_after_backward(self, seen: SeenStep) -> None:
        """Warns where it would refuse, since an error here would lose the gradients."""
        try:
            self._review(seen)
        except BudgetError as error:
            warnings.warn(f"The last step went over its budget. {error}", stacklevel=1)

    def _publish(self, totals: Totals) -> None:
        self._latest = totals
        if totals.overrun:
            warnings.warn(totals.overrun, stacklevel=1)
        elif overrun := self._limit.overrun(totals.peak, self._reading):
            self._warn_once("overrun", overrun)

    def _warn_once(self, subject: str, message: str) -> None:
        if subject not in self._said:
            self._said.add(subject)
            warnings.warn(message, stacklevel=1)
