"""Turns the user's limit into the room that each step has.

A budget bounds the step. A total bounds the device, so the step gets what the rest of the job
leaves. `auto` is a total that is read off the device, but refuses only what cannot fit in the
memory that was free at first: the rest is a forecast, and the device has the last word.
"""

import warnings
import weakref
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cache
from typing import Any

import torch
from torch.optim import Optimizer

from tightfit_remat import BudgetError
from tightfit_step import _torch
from tightfit_step._allocator import Cap, card_margin
from tightfit_step._beside import Beside
from tightfit_step._budget import Budget, spell_size
from tightfit_step._devices import Devices, absent_margin
from tightfit_step._footprint import UPDATE, Footprint, Margin
from tightfit_step._free_memory import card_size
from tightfit_step._graph import COMPILING, PlannedGraph
from tightfit_step._in_backward import unwrapped
from tightfit_step._room import Fate, Room

_SLACK = 0.005
"""The share of a total that is left for what the script comes to hold, such as larger batches."""
_FEW_GRADIENTS = 0.05
"""Gradients up to this share of the room get theirs at once, so accumulating compiles nothing."""
_JOBS = weakref.WeakSet["Job"]()


class Job:
    """`reserve` is what `auto` leaves free. `arena` is given if a runtime holds the step."""

    def __init__(
        self, budget: Budget | None, reserve: int = 0, arena: Callable[[], int] | None = None
    ) -> None:
        self.beside = Beside(arena)
        self.kept_back = 0
        """Bytes that plans leave free for the caller, as far as their floor allows."""
        self._kind, self._reserve = budget.kind if budget else None, reserve
        self.is_whole_device = self._kind in ("total", "auto")
        self._has_arena, self._is_strict = arena is not None, self._kind == "total"
        value = int(budget.value) if budget else 0
        self._bytes = value if self._kind == "bytes" else None
        self._total = value if self._kind == "total" else None
        self._margin, self._cap = Margin(bytes=COMPILING), Cap()
        self._read: set[torch.device] = set()
        self._rooms: dict[tuple[Fate, int, int], Room] = {}
        self._pending = weakref.WeakKeyDictionary[Any, PlannedGraph]()
        self._waiting: list[PlannedGraph] = []
        self._footprint: Footprint | None = None
        self._said: set[str] = set()
        if self.is_whole_device:
            _JOBS.add(self)
            _watch_optimizers()

    def leave(self) -> None:
        """Until its next step, optimizers are none of its business."""
        _JOBS.discard(self)

    def name_optimizer(self, optimizer: object) -> None:
        self.beside.optimizers.add(unwrapped(optimizer, "optimizer="))
        self.beside.recount()
        self._is_strict = self.is_whole_device

    def begin(self, arguments: object) -> None:
        if self.is_whole_device:
            _JOBS.add(self)
            self._waiting = list(self._pending.values())
            self.beside.note_passing(arguments)
            self.beside.read_card(anew=True)
            self._cap.hold("forward")

    def end(self, results: object) -> None:
        if self.is_whole_device:
            self.beside.note_passing(results)
            self._cap.release("forward")
            for each in _torch.plain_tensors(results) if self.beside.is_card else ():
                if each.grad_fn:  # Uncompiled code may come first in backward.
                    each.grad_fn.register_prehook(self._cap_backward)

    def reach(self, devices: Devices) -> None:
        """Before a graph is planned, once the libraries that it needs have started."""
        beside = self.beside
        if not self.is_whole_device:
            return
        beside.read_card(anew=False, more=devices.started)
        if not devices.each <= self._read:
            self._read |= devices.each
            self._read_device(devices)
        self.room()
        self._check_update()

    def room(self) -> Room:
        room = self._room()
        if self.kept_back and room.most is not None:
            return replace(room, beside=room.beside + self.kept_back)
        return room

    def _room(self) -> Room:
        if self._total is None:
            reading = self.beside.parameters.read()
            return self._rooms.get(reading) or self._rooms.setdefault(reading, self._step(*reading))
        found = self._footprint = self.beside.footprint(sum(g.plan.held for g in self._waiting))
        total, margin = self._total, self._margin
        free = total - margin.of(total) - found.lasting - self._held_beside(found)
        most, slack = max(int(free / margin.fragmentation), 0), int(_SLACK * total)
        beside = int(found.assumed_state / margin.fragmentation) + slack
        if not found.accumulated and found.gradients <= _FEW_GRADIENTS * (most - beside):
            beside += int(found.gradients / margin.fragmentation)
        if self._bytes is not None and not self._is_strict:
            most, beside = max(most, self._bytes), beside + max(self._bytes - most, 0)
        return Room(most, beside, slack, self.beside.parameters.read()[0])

    def watch(self, node: Any, graph: PlannedGraph) -> None:
        """What a forward has saved stays until the backward of its autograd `node`."""
        self._pending[node], key = graph, weakref.ref(node)

        def begin_backward(_: object) -> None:
            self._pending.pop(key(), None)
            self._cap_backward()

        node.register_prehook(begin_backward)

    def check(self, peak: int) -> None:
        """Warns of what no refusal covers, for a step of this peak."""
        if not (self._total and (found := self._footprint)):
            return
        peaks = [peak + self._held_beside(found)]
        # The earlier forward's backward runs last, while this one's gradients wait for it.
        peaks += [graph.peak + found.gradients - graph.plan.held for graph in self._waiting]
        needed = self._margin.total_for(found.lasting, 0) + max(peaks)
        if needed > self._total + 1 and "over" not in self._said:
            self._said.add("over")
            remedy = "Lower the batch size."
            if self._waiting:
                remedy = "Two forwards come before one backward: compile a function that does both."
            warnings.warn(
                f"This job may hold {needed} bytes, over its total of {spell_size(self._total)}. "
                + remedy,
                stacklevel=1,
            )

    def restated(self, error: BudgetError) -> BudgetError:
        """The refusal of a step, in terms of the user's limit."""
        if not (self._is_strict and self._total and (found := self._footprint)) or UPDATE in str(
            error
        ):
            return error
        return found.refuse_step(self._total, self._margin, error, self._held_beside(found))

    def figures(self) -> dict[str, Any]:
        """The fields of a report's `footprint`."""
        total, found = self._total, self._footprint or self.beside.footprint()
        return asdict(found) | {"total": total, "margin": self._margin.of(total) if total else 0}

    def _cap_backward(self, *_: object) -> None:
        if self._cap.hold("backward"):
            _torch.after_backward(lambda: self._cap.release("backward"))

    def _step(self, fate: Fate, gradients: int, _: int) -> Room:
        if self._kind is None:
            return Room(fate=Fate(stepped=fate.stepped))
        return Room(self._bytes, gradients * fate.adds, 0, fate)

    def _held_beside(self, found: Footprint) -> int:
        waiting = found.gradients if self._waiting else 0
        return found.accumulated + waiting + found.update * self._has_arena

    def _read_device(self, devices: Devices) -> None:
        device = self.beside.device
        if self._kind == "auto":
            free = max(devices.usable() - self._reserve, 0)
            self._bytes = min(free, self._bytes or free)
            # `usable` has allowed for fragmentation, which does not apply to what comes to stay.
            factor = devices.allocator.fragmentation
            self._margin = Margin(fragmentation=factor)
            self._total = self.beside.existing_bytes() + int(factor * self._bytes)
        elif devices.is_absent and self._total:
            self._margin = absent_margin(self._total)
        elif device.type == "cuda" and self._total:
            self._margin = card_margin(devices.allocator, device)
            if self.beside.is_card:
                self._total = min(self._total, card_size(device))
                self._cap = Cap(device, self._total)
                self._cap.hold("forward")

    def _check_update(self) -> None:
        if not self._total:
            return
        found = self.beside.footprint() if self._footprint is None else self._footprint
        if found.optimizer and found.total_for_update(self._margin) > self._total:
            error = found.refuse_update(self._total, self._margin)
            if self._is_strict:
                raise error
            if "update" not in self._said:
                self._said.add("update")
                warnings.warn(str(error).rpartition("\n")[0], stacklevel=1)

    def _before_update(self, optimizer: Optimizer) -> None:
        is_new = optimizer not in self.beside.optimizers
        if self.beside.note_optimizer(optimizer) and not _torch.in_backward():
            if is_new or not optimizer.state:
                self.beside.read_card(anew=True)
                self._footprint = self.beside.footprint()
                self._check_update()
            self._cap.hold("update")

    def _after_update(self, optimizer: Optimizer) -> None:
        beside = self.beside
        self._cap.release("update")
        if beside.note_optimizer(optimizer):
            beside.note_state()
        elif beside.is_card and not beside.optimizers.has_stepped:
            beside.optimizers.has_stepped = True  # It may update copies, and the card tells all.
            beside.recount()


@cache
def _watch_optimizers() -> None:
    def each_job(call: Callable[[Job, Optimizer], None]) -> Callable[[Optimizer], None]:
        def tell(optimizer: Optimizer) -> None:
            for job in list(_JOBS):
                call(job, optimizer)

        return tell

    _torch.around_updates(each_job(Job._before_update), each_job(Job._after_update))
