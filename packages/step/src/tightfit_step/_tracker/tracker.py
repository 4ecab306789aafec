"""Knows where each step begins and ends, and owns all that changes from one step to the next.

The observers read the process, and the functions of `_divide` decide. The tracker's parts join the
two: `Accounts` keeps the room, `Calls` counts a step's graphs, `Reviews` settles a step that has
ended, and `BackwardChecks` and `UpdateChecks` watch what the script does afterwards.
"""

import math
import sys
import threading
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch.optim import Optimizer

from tightfit_remat import Aim, BudgetError, format_size
from tightfit_step import _torch
from tightfit_step._backward.backwards import observe_backwards
from tightfit_step._backward.data_writes import watch_data_writes
from tightfit_step._backward.in_backward.handle import unwrapped
from tightfit_step._backward.in_backward.updates import parameters_of
from tightfit_step._budget import Budget, Overhead
from tightfit_step._device.allocator import expand_segments, keep_allocator
from tightfit_step._device.devices import Devices
from tightfit_step._divide.advice import Batch, Fitting, with_planned
from tightfit_step._divide.graph import PlannedGraph
from tightfit_step._divide.room import PlannedFor, Room
from tightfit_step._observe.gap import OPEN_GAPS, Gap
from tightfit_step._observe.optimizers import update_bytes, watch_updates
from tightfit_step._observe.parameters import GraphInputs, read_inputs
from tightfit_step._offload.residence import Residence
from tightfit_step._patches import release_patches
from tightfit_step._tracker.accounts import Accounts, Arena, SharedRoom
from tightfit_step._tracker.backwards import BackwardChecks
from tightfit_step._tracker.calls import Calls, LetGo, Running
from tightfit_step._tracker.figures import Figures
from tightfit_step._tracker.largest import Largest
from tightfit_step._tracker.recording import Recording
from tightfit_step._tracker.reviews import Reviews
from tightfit_step._tracker.updates import UpdateChecks

_Result = TypeVar("_Result")


class Tracker:
    """Holds one budget or total over a job. `reserve` is what `auto` leaves free.

    A step is one call of `run`. Outside `run`, it lasts from a forward until any backward, or
    until its autograd graph is dropped.
    """

    def __init__(self, budget: Budget | None, reserve: int = 0, arena: Arena | None = None) -> None:
        self.residence: Residence | None = None
        """Where the weights are, if they may be offloaded."""
        self._accounts = accounts = Accounts(budget, reserve, arena)
        self._reviews = reviews = Reviews(accounts)
        self._calls = Calls(accounts, reviews, arena)
        self._backwards = BackwardChecks(accounts, self._calls, reviews.measurements)
        self._updates = UpdateChecks(accounts)
        self._lock, self._is_open = threading.RLock(), False

    def allow_offload(self, device: torch.device | None) -> Residence:
        """Lets weights leave the device, which is this one or else wherever they are."""
        accounts = self._accounts
        self.residence = self._updates.residence = residence = Residence(
            device, accounts.room_for_update, accounts.note_moved
        )
        return residence

    def note_prospect(self, needed: int | None) -> None:
        """Takes in what the next call would need with offload, so that a refusal can name that."""
        self._accounts.with_offload = needed

    def shared_room(self, devices: Devices, arguments: object) -> SharedRoom:
        """Returns what a total leaves for the weights, their gradients and state, and a call."""
        keep_allocator(self)
        return self._accounts.shared_room(devices, arguments, self._calls.still_waiting())

    def adopt(
        self, model: object = None, optimizer: object = None, *, is_in_place: bool = False
    ) -> None:
        """Starts watching the process, and counts the model and the optimizers as the job's.

        `optimizer` is one, or a list. If the model `is_in_place`, a total covers any use of it.
        """
        accounts = self._accounts
        self._is_open = True
        self._backwards.is_in_place |= is_in_place
        watch_data_writes(self)
        if accounts.limit.is_given:
            observe_backwards(self._backwards)
        if accounts.limit.is_whole_device:
            watch_updates(self._updates)
        if accounts.limit.is_given and accounts.memory.is_card:  # Its plans count on that.
            keep_allocator(self)
            expand_segments(accounts.memory.device)
        if isinstance(model, torch.nn.Module):
            accounts.memory.note_model(model)
        several = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
        for each in several if optimizer is not None else ():
            accounts.memory.name_optimizer(own := unwrapped(each, "optimizer="))
            if self.residence:
                self.residence.note_optimizer(own)
            accounts.limit = replace(accounts.limit, is_strict=accounts.limit.is_whole_device)
            accounts.forget_room()

    def close(self) -> None:
        """Undoes every hook and patch that only this job needs. A later step installs them anew."""
        self._is_open = False
        self._reviews.measurements.close_gap()
        self._accounts.cap.lift()
        self._calls.hooks.restore()
        for user in (self._updates, self._backwards, self):
            release_patches(user)

    # Before and while a graph is planned.

    @property
    def running(self) -> Running | None:
        return self._calls.running

    @property
    def has_calls(self) -> bool:
        """True if the running step has called a graph."""
        return self._calls.has_calls

    @property
    def has_stepped(self) -> bool:
        return bool(self._accounts.latest.calls)

    def note(self, inputs: Sequence[Any], is_whole: bool) -> GraphInputs:
        """Takes in the real inputs of a graph that is about to be planned, and describes them."""
        accounts = self._accounts
        # Inside a step, some inputs are the step's own values.
        accounts.memory.note_inputs(inputs, [x for x in inputs if is_whole or _torch.is_static(x)])
        accounts.memory.engines.note(inputs)
        if torch.is_grad_enabled() and not _torch.in_backward():
            accounts.read_again()
        room = accounts.division.room if is_whole else accounts.division.shares.planned_for.room
        return read_inputs(inputs, room.use)

    def note_chained(
        self, roots: Collection[torch.nn.Module], device: torch.device | None = None
    ) -> None:
        """Takes in the modules of a chain, which counts FSDP2's passing memory by itself.

        `device` is the job's, if its weights may all be elsewhere.
        """
        memory = self._accounts.memory
        tensors = [each for root in roots for each in (*root.parameters(), *root.buffers())]
        memory.device = device or memory.device
        memory.note_inputs(tensors, tensors)
        memory.engines.is_planned = True
        for root in roots:
            memory.engines.note_ddp(root)
        memory.engines.read(memory.parameters)

    def note_held(self, tensors: object) -> None:
        """Counts tensors that the script may still hold in the next step."""
        self._accounts.memory.note_results(tensors)

    @contextmanager
    def reserving(self, size: int) -> Iterator[None]:
        """Has the graphs that are planned inside leave this much free, if their floor allows."""
        self._accounts.reserved = size
        try:
            yield
        finally:
            self._accounts.reserved = 0

    def prepare(self, devices: Devices) -> None:
        """Reads the room again, for a step on these devices. Raises if the update cannot fit."""
        keep_allocator(self)
        self._accounts.prepare(devices, not self._calls.is_evaluating)

    @property
    def room(self) -> Room:
        """The memory that the running call may use, with or without gradients."""
        return self._accounts.room(not self._calls.is_evaluating)

    def room_without_backward(self, is_whole: bool) -> Room:
        """Returns the room of a graph that has no backward, in any kind of call."""
        return self.room if is_whole else self.room.halved()

    def taking(self, leaves: Sequence[torch.Tensor]) -> int:
        """Returns the most that hooks and an update in backward take for one leaf's gradient."""
        hooked = list(filter(_torch.gradient_hooks, leaves))
        updates = update_bytes(leaves) if self.room.use.stepped else ()
        return max(updates, default=0) + (self._calls.hooks.bytes(hooked) if hooked else 0)

    def aim(self, key: Hashable, devices: Devices, overhead: Overhead, *, is_whole: bool) -> Aim:
        """Returns how much memory to plan the graph of this key for, for its next call."""
        accounts = self._accounts
        if accounts.limit.is_given:
            self.prepare(devices)
        if self._calls.is_evaluating:  # The call has turned gradients on for a part of itself.
            accounts.read_again()
        division = accounts.division
        return division.whole_aim(overhead) if is_whole else division.aim(self._calls.slot(key))

    def ceiling(self, is_whole: bool) -> float:
        """Returns the peak up to which a graph may be planned for larger sizes than it has now."""
        accounts = self._accounts
        room = accounts.division.room
        if room.most is None or is_whole:
            return math.inf if room.most is None else room.most
        is_alone = sum(call.graph.needs_gradient for call in accounts.latest.calls) == 1
        left = (room.aim - self._calls.step.held * self.has_calls) * accounts.division.may_round_up
        return left if is_alone else left / 2  # Half is left for the graphs that may follow.

    def restated(self, error: BudgetError, *, is_evaluation: bool = False) -> BudgetError:
        """Returns the refusal of a graph in terms of the limit that the user gave.

        `is_evaluation` says that it is for a call without gradients that has already returned.
        """
        return self._accounts.restated(error, not (is_evaluation or self._calls.is_evaluating))

    @contextmanager
    def for_largest(self) -> Iterator[None]:
        """Has the room and the batch inside be those of the largest batch that is to come.

        They stay so after an error, for its refusal to be worded in their terms.
        """
        accounts, largest = self._accounts, self.running.largest if self.running else None
        first = accounts.memory.batch
        accounts.memory.batch = first.grown(largest or {})
        accounts.suppose_accumulation(isinstance(largest, Largest) and largest.accumulates)
        yield
        accounts.memory.batch = first
        accounts.suppose_accumulation(False)

    def refuse_largest(
        self, error: BudgetError, fitting: Callable[[], Fitting] | None = None
    ) -> None:
        """Raises for the largest batch, which does not fit. Warns if that batch may never come.

        `fitting` plans the remedies for that warning.
        """
        if not isinstance(largest := self.running.largest if self.running else None, Largest):
            raise error
        error = replace(error, causes=(largest.cause, *error.causes))
        if largest.is_certain:
            raise error
        error = with_planned(self.restated(error), fitting()) if fitting else self.restated(error)
        self._accounts.warn_of("largest", "A later batch may be refused.", error)

    @property
    def batch(self) -> Batch:
        """The shape of the latest call's arguments."""
        return self._accounts.memory.batch

    def expect(self, optimizer: object) -> None:
        """Counts from now on the state that a trainer's optimizer will make for the model."""
        accounts = self._accounts
        if accounts.limit.is_whole_device and isinstance(optimizer, Optimizer):
            own = unwrapped(optimizer, "A trainer")
            if not accounts.memory.knows(own) and accounts.memory.owns(parameters_of(own)):
                accounts.memory.name_optimizer(own)
                if self.residence:
                    self.residence.note_optimizer(own)
                accounts.forget_room()

    @property
    def room_to_evaluate(self) -> int | None:
        """The most that a call without gradients may hold between steps, if a total bounds it."""
        accounts = self._accounts
        return accounts.limit.total and accounts.limit.room(accounts.between_steps).most

    def refuse_evaluation(self, error: BudgetError, is_certain: bool) -> None:
        """Raises for an evaluation that is to come. Warns unless it `is_certain` not to fit."""
        error = self._accounts.limit.restated(error, self._accounts.between_steps)
        if is_certain:
            raise error
        self._accounts.warn_of("later evaluation", "Evaluation may be refused.", error)

    def register(self, graph: PlannedGraph) -> PlannedGraph:
        """Returns a graph that has just been planned, with what it was planned for."""
        accounts = self._accounts
        division, plan = accounts.division, graph.plan
        if not graph.needs_gradient:
            room, peak = self.room_without_backward(graph.is_whole), graph.overhead.gross(plan.peak)
            if self._calls.is_evaluating:
                accounts.note_evaluation(peak)
            return replace(graph, planned_for=PlannedFor(room, peak))
        if graph.is_tied:
            self._reviews.tied.add(graph.key)
        if not graph.is_whole:
            aim = division.aim(self._calls.slot(graph.key))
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
        accounts, calls = self._accounts, self._calls
        with self._lock:
            if self.running:
                return call(*args, **kwargs)
            is_training, result = torch.is_grad_enabled(), None
            if is_training and self._reviews.measurements.gap:
                self._reviews.measurements.close_gap()
            if OPEN_GAPS:
                with ExitStack() as stack:
                    for gap in list(OPEN_GAPS):
                        stack.enter_context(gap.paused(gap is self._reviews.measurements.gap))
                    return self.run(call, args, kwargs, largest)
            calls.running = Running(sys._getframe(), is_training, largest, _torch.modes())
            calls.step = step = Recording((args, kwargs))
            first_node = _torch.next_node_id()
            try:
                self._begin((args, kwargs))
                if is_training and self._reviews.measurements.is_due and accounts.limit.is_given:
                    step.measure()
                try:
                    result = call(*args, **kwargs)
                finally:
                    for meter in filter(None, (calls.step.meter, step.meter)):
                        meter.stop()  # A refusal that the script caught has begun a new recording.
                has_calls = bool(calls.step.calls)
                self._reviews.end(calls.step, result)
                made = accounts.memory.note_results(result)
                if has_calls and accounts.limit.is_given:
                    nodes = range(first_node, _torch.next_node_id())
                    self._backwards.note_returned(nodes, (args, kwargs), made)
            finally:
                calls.running, calls.step = None, Recording()
                if accounts.cap.card is not None:
                    accounts.cap.end_forward(result)
            return result

    def is_current(self, graph: PlannedGraph) -> bool:
        """True if the next call of this graph should run this plan."""
        accounts, calls = self._accounts, self._calls
        if not graph.needs_gradient:  # As a part of a training step it is counted as it is.
            is_alone = calls.is_evaluating or (self.running and graph.is_whole)
            if not (is_alone and graph.planned_for):
                return True
            return graph.planned_for.still_fits(self.room_without_backward(graph.is_whole))
        if _torch.in_backward():  # A checkpoint must repeat the very plan that its forward ran.
            is_repeat = calls.checkpointed and graph.planned_for and _torch.packs_saved_tensors()
            return graph in calls.checkpointed or not is_repeat
        if not (self.running or self.has_calls):
            self._begin(())
            accounts.cap.release("forward")
        slot = (None, 0) if graph.is_whole else calls.slot(graph.key)
        return accounts.division.serves(graph, slot)

    def why_not(self, graph: PlannedGraph) -> str:
        """Returns, in the user's words, why a plan is not current."""
        if not graph.needs_gradient:
            return f"the call now has {format_size(self.room.aim)}"
        return self._accounts.division.why_not(graph)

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
        return self._calls.counted(compiled, graph, static, on_refusal, on_node)

    def count_chain(self, step: PlannedGraph, node: Any, let_go: LetGo | None = None) -> None:
        """Counts a step that was planned as a chain, as if it were one whole graph.

        `node` is the autograd node that its backward reaches first, if it has one.
        """
        self._calls.count_chain(step, node, let_go)

    def open_gap(self) -> Gap | None:
        """Starts measuring the modules before a chain's backward, unless a total does that."""
        is_total = self._accounts.limit.is_whole_device
        return None if is_total else self._reviews.measurements.open_gap()

    def figures(self) -> Figures:
        return self._accounts.figures()

    def _begin(self, arguments: object) -> None:
        """Reads the room of a call. For a training step, it finds the shares that suit that."""
        if not self._is_open:
            self.adopt()
        accounts, calls = self._accounts, self._calls
        is_training = not calls.is_evaluating
        has_changed = accounts.begin(arguments, calls.still_waiting(), is_training)
        if calls.waiting and accounts.is_crowded(is_training) and calls.make_room():
            has_changed |= accounts.begin(arguments, calls.still_waiting(), is_training)
        if has_changed:
            self._reviews.must_walk |= not accounts.division.shares.planned_for.peak
