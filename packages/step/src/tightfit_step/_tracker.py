"""Knows where a step begins and ends, and counts each call of a graph against the ledger."""

import sys
import threading
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import torch
from torch.fx import GraphModule

from tightfit_remat import BudgetError
from tightfit_step import _torch
from tightfit_step._gap import Gap
from tightfit_step._graph import PlannedGraph
from tightfit_step._hooks import Hooks, copying_bytes
from tightfit_step._ledger import Ledger
from tightfit_step._meter import Meter
from tightfit_step._parameters import takers

_Result = TypeVar("_Result")


class Running(NamedTuple):
    """A step that `Tracker.run` has marked out."""

    frame: FrameType
    is_training: bool
    largest: Mapping[int, int] | None
    """For a side of the batch, the most that it may grow to in later steps."""
    meter: Meter | None = None
    """It reads what runs between the graphs, if this step is measured."""
    modes: int = 0
    """How many dispatch modes were on when it began."""


class Tracker:
    """Outside `run`, a step lasts from a forward until any backward, or until it is dropped.

    `begin_step` is told, before a step's first graph, how much a runtime may hold for the graphs.
    """

    def __init__(
        self, ledger: Ledger, begin_step: Callable[[int | None], None] | None = None
    ) -> None:
        self._ledger, self._job, self._begin_step = ledger, ledger.job, begin_step
        self._engines = ledger.job.beside.engines
        self._hooks = Hooks()
        self._lock = threading.RLock()
        self._running: Running | None = None
        self._gap: Gap | None = None
        """The one that the running call lies in, if that is measured."""
        self._first_node: Callable[[], object] = lambda: None

    @property
    def running(self) -> Running | None:
        return self._running

    def run(
        self,
        call: Callable[..., _Result],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        largest: Mapping[int, int] | None = None,
    ) -> _Result:
        """Makes the call as one step. Threads take turns, and a call inside it is a part of it."""
        with self._lock:
            if self._running:
                return call(*args, **kwargs)
            is_training = torch.is_grad_enabled()
            gap = self._ledger.gap
            if gap.is_open and not is_training:
                with gap.own_call():
                    self._gap = gap
                    try:
                        return self.run(call, args, kwargs)
                    finally:
                        self._gap = None
            gap.close()
            meter = Meter() if is_training and self._ledger.wants_measuring else None
            # `is_whole` needs every frame from this one to Dynamo to be torch's.
            self._running = Running(sys._getframe(), is_training, largest, meter, _torch.modes())
            result = None
            try:
                if is_training:
                    self._job.begin((args, kwargs))
                    self._ledger.open()
                self._ledger.begin((args, kwargs), meter)
                if meter:
                    meter.start()
                try:
                    result = call(*args, **kwargs)
                finally:
                    if meter := self._running.meter:
                        meter.stop()
                self._ledger.end(result)
            finally:
                self._running = None
                self._job.end(result)
            return result

    def note(self, inputs: Sequence[Any], is_whole: bool) -> None:
        """Before a graph is compiled for these inputs. Inside a step, some are its own values."""
        lasting = [x for x in inputs if is_whole or _torch.is_static(x)]
        self._job.beside.note(inputs, lasting)
        self._engines.note(inputs)
        if torch.is_grad_enabled() and not _torch.in_backward():
            self._ledger.update()

    def takers(self, inputs: Sequence[Any], is_whole: bool) -> tuple[dict[int, Any], int]:
        """For `handing_over`; and the most that those leave for one input's gradient hooks."""
        found = takers(inputs, self._ledger.fate(is_whole))
        return found, max((copying_bytes(inputs[i]) for i in found), default=0)

    def is_current(self, graph: PlannedGraph) -> bool:
        """Whether a compiled graph's plan is still the one to run."""
        if not (self._running or self._is_open() or _torch.in_backward()):
            self._job.begin(())
            self._ledger.open()
            self._job.end(())
        # Checkpointing outside the graph must repeat the very plan that its forward ran.
        return self._ledger.is_current(graph) and (not graph.is_stale or _torch.in_backward())

    def why_not(self, graph: PlannedGraph) -> str:
        return self._ledger.why_not(graph)

    def _is_open(self) -> bool:
        return self._ledger.has_calls and self._first_node() is not None

    def is_whole(self, graph: GraphModule) -> bool:
        """Whether the graph that Dynamo is compiling is all that the running step does."""
        running = None if self._ledger.has_calls else self._running
        return running is not None and _torch.is_whole_call(graph, running.frame)

    def counted(
        self,
        compiled: Callable[..., _Result],
        graph: PlannedGraph,
        *,
        static: Collection[int] = (),
        on_refusal: Callable[[BudgetError], None] = lambda _: None,
        on_node: Callable[[Any], None] | None = None,
    ) -> Callable[..., _Result]:
        """`compiled`, refused before it runs if it does not fit.

        `static` are the positions of the inputs that outlast the step. `on_node` is given the
        autograd node of each call.
        """
        ledger, is_marked = self._ledger, not graph.needs_gradient
        job, engines = self._job, self._engines
        leaves: list[int] = []  # the positions of the inputs that get a `.grad`

        def run(*inputs: Any) -> Any:
            if _torch.in_backward():  # Checkpointing outside the graph is repeating it.
                return compiled(*inputs)
            hooked, running = _torch.with_gradient_hooks(inputs, leaves), self._running
            is_usual = running and not (hooked or on_node or running.meter or job.is_whole_device)
            if is_usual and not engines.is_watching and ledger.repeats(graph):
                if self._begin_step:
                    self._begin_step(ledger.room_for(graph))
                return compiled(*inputs)
            if not (graph.needs_gradient or (running and running.is_training)):
                if self._gap:
                    self._gap.note(graph.peak)
                return compiled(*inputs)
            if not graph.has_run:
                if _torch.is_compiling():  # DDP runs each bucket's graph to learn its shapes.
                    return compiled(*inputs)
                leaves[:] = (i for i, x in enumerate(inputs) if _is_trained(x))
                hooked = _torch.with_gradient_hooks(inputs, leaves)
            return checked(inputs, hooked, running)

        def checked(inputs: Sequence[Any], hooked: list[Any], running: Running | None) -> Any:
            nonlocal is_marked
            is_first = not running and not self._is_open()
            if is_first:
                ledger.begin()
            if running and not running.meter and ledger.should_measure(graph):
                running = self._start_measuring(running)
            self._before(graph, inputs, hooked, static)
            try:
                ledger.enter(graph, inputs, static)
            except BudgetError as error:
                on_refusal(error)
                raise
            first_id = _torch.next_node_id()
            meter = running.meter if running and running.meter and running.meter.stop() else None
            try:
                outputs: Any = compiled(*inputs)
            finally:
                if meter:  # The plan accounts for the graph.
                    meter.start()
            ledger.leave(outputs)
            needs_node = on_node or not running or not is_marked or job.is_whole_device
            if needs_node and (node := _torch.compiled_node(outputs, first_id)):
                if not is_marked:
                    _torch.mark_planned(node)
                    is_marked = True
                if on_node:
                    on_node(node)
                if job.is_whole_device:
                    job.watch(node, graph)
                if not running:
                    node.register_prehook(lambda _: ledger.end())
                    self._first_node = weakref.ref(node) if is_first else self._first_node
            return outputs

        return run

    def _start_measuring(self, running: Running) -> Running:
        """Not inside a mode that the step has turned on, which would end before the meter."""
        if _torch.modes() == running.modes:
            self._ledger.measure(meter := Meter())
            self._running = running = running._replace(meter=meter)
            meter.start()
        return running

    def _before(
        self, graph: PlannedGraph, inputs: Sequence[Any], hooked: list[Any], static: Collection[int]
    ) -> None:
        ledger = self._ledger
        if not ledger.has_calls:
            if self._begin_step:
                self._begin_step(ledger.room_for(graph))
            self._engines.begin_step()
        self._engines.note(inputs)
        if graph.has_run and not ledger.latest.calls:  # One graph may serve several layers.
            self._job.beside.note(inputs, [x for i, x in enumerate(inputs) if i in static])
        if (for_hooks := self._hooks.bytes(hooked) if hooked else 0) != graph.hooks:
            ledger.note_hooks(graph, for_hooks)


def _is_trained(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad and value.is_leaf
