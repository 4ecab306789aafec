"""The runtime's public API, and the choice at each call to warm up, record or replay."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, get_args

import torch

from tightfit_graphtree import _ops, _torch
from tightfit_graphtree._arguments import Arguments
from tightfit_graphtree._graph import Boxed, Graph, Role
from tightfit_graphtree._record.recorder import Limits, Recorder
from tightfit_graphtree._record.recording import Recording
from tightfit_graphtree._record.shapes import Shapes, ShapeState
from tightfit_graphtree._record.walk import Walk
from tightfit_graphtree._trace import Clock, Uncapturable
from tightfit_graphtree._warmup.borrow import Borrower
from tightfit_graphtree._warmup.warmup import WarmUp

_NOT_RUN = object()


@dataclass(frozen=True)
class Counters:
    """A tree's statistics. Each call adds to exactly one of the first four."""

    warmups: int = 0
    recordings: int = 0
    replays: int = 0
    uncaptured: int = 0
    arena_bytes: int = 0


class Tree:
    """The recordings of some callables, and the arena that they share on each device.

    `max_bytes` limits what recordings hold on one device, beyond the outputs that the caller keeps
    from earlier steps. `max_shapes` is how many shapes of one callable are recorded. After
    `max_siblings` recordings at one place in the tree, outputs that the caller keeps are copied out
    of the arena. `debug` poisons dead memory and audits the arena after each replay.
    """

    def __init__(
        self,
        *,
        max_bytes: int | None = None,
        max_shapes: int = 8,
        max_siblings: int = 4,
        debug: bool = False,
    ) -> None:
        self._limits = Limits(
            None, _positive("max_shapes", max_shapes), _positive("max_siblings", max_siblings)
        )
        self.max_bytes = max_bytes
        self._debug = debug
        self._lock = threading.RLock()
        self._running: int | None = None  # the thread that is inside a call
        self._recorder = Recorder()
        self._clock = Clock()
        self._walk = Walk(0)
        self._warmups = self._replays = self._uncaptured = 0

    @property
    def max_bytes(self) -> int | None:
        """The byte limit. A new value applies to the recordings made from then on."""
        return self._limits.max_bytes

    @max_bytes.setter
    def max_bytes(self, value: int | None) -> None:
        checked = None if value is None else _positive("max_bytes", value)
        self._limits = replace(self._limits, max_bytes=checked)

    @property
    def counters(self) -> Counters:
        with self._lock:
            nbytes = sum(arena.nbytes for arena in self._recorder.arenas.values())
            count = self._recorder.count
            return Counters(self._warmups, count, self._replays, self._uncaptured, nbytes)

    @staticmethod
    def copies_results(op: object) -> bool:
        """True if `op` allocates its results outside the arena, so they briefly count twice."""
        return isinstance(op, _torch.Op) and _ops.allocates(op)

    def mark_step(self) -> None:
        """Says that the next call begins a step. This is a hint: no result depends on it."""
        self._walk.is_marked_over = True

    def reset(self) -> None:
        """Frees all recordings and the arena, and zeroes the counters. Held outputs stay valid."""
        with self._lock:
            self._recorder.clear()
            self._walk = Walk(self._walk.number + 1)
            self._warmups = self._replays = self._uncaptured = 0

    def __str__(self) -> str:
        with self._lock:
            nodes = sorted(self._recorder.recordings(), key=lambda node: node.number)
            heading = f"graph tree, arena of {self.counters.arena_bytes} bytes"
        numbers = {node.number for node in nodes}
        children: dict[int | None, list[Recording]] = {}
        for node in nodes:
            children.setdefault(node.parent if node.parent in numbers else None, []).append(node)
        return "\n".join([heading, *_lines(children)])

    def _call(self, graph: Graph, shapes: Shapes, inputs: list[Any]) -> Any:
        if not isinstance(inputs, list):
            raise TypeError(
                f"{graph.name} was given a {type(inputs).__name__}, and a boxed callable takes one "
                "list. Call it as f([x, y])."
            )
        if _torch.is_intercepted():  # part of an outer call, and recorded with it
            return graph.visible(inputs)
        if self._running == threading.get_ident():
            return graph.function(inputs)
        arguments = Arguments(inputs)
        with self._lock:
            shape = shapes.called_with(arguments.key)
            if self._walk.ends_before(graph.role, shape.owner):
                self._walk = Walk(self._walk.number + 1)
                self._recorder.compact(self._walk)
            walk = self._walk
            self._running = threading.get_ident()
            try:
                outputs = self._run(graph, shapes, shape, arguments, walk)
            finally:
                self._running = None
        if outputs is _NOT_RUN:
            outputs = graph.function(arguments.take())
        walk.passed(graph.role, shape.owner, arguments.addresses, outputs)
        return outputs

    def _run(
        self, graph: Graph, shapes: Shapes, shape: ShapeState, arguments: Arguments, walk: Walk
    ) -> Any:
        if reason := arguments.objection or _ambient_objection():
            self._decline(graph, walk, reason)
            return _NOT_RUN
        hint = walk.take_hint(shape.owner)
        # A warm-up may run under a dispatch mode: AOTAutograd puts one around every first call.
        is_watched = _torch.under_dispatch_mode()
        candidates = [] if is_watched else shape.recordings
        for recording in sorted(candidates, key=lambda each: each.parent != walk.parent):
            if recording.admits(arguments):
                self._replays += 1
                recording.replays += 1
                return self._replay(recording, shape, arguments, walk)

        self._recorder.note(shape, arguments, walk)
        reason = shape.objection or self._shape_objection(shapes, shape)
        is_due = reason is None and shape.is_warm and not (walk.is_warming or walk.is_unbounded)
        if is_due and is_watched:
            reason = "a TorchDispatchMode is active, and would not see the operators of a replay"
        elif is_due:
            try:
                recording = self._recorder.record(graph, shape, arguments, walk, hint, self._limits)
            except Uncapturable as error:
                reason = str(error)
            else:
                if not recording.admits(arguments):
                    raise RuntimeError(f"A new recording of {graph.name} overlaps a live tensor.")
                return self._replay(recording, shape, arguments, walk)
        # A warm-up is slow, so if there are many shapes, only one that recurs is warmed up.
        is_novel = shape.calls == 1 and len(shapes.states) > self._limits.max_shapes
        borrower = self._borrower(arguments, walk)
        if reason is None and not is_novel and (walk.is_warming or not shape.is_warm):
            walk.is_warming = True
            outputs = self._watch(graph, shape, arguments, walk, borrower)
            self._warmups += 1
            shape.warmed(walk.traces)
            if objection := walk.traces[-1].objection:
                shape.objection = objection
                graph.warn(objection)
            return outputs
        self._decline(graph, walk, reason)
        return self._watch(graph, shape, arguments, walk, borrower) if borrower else _NOT_RUN

    def _replay(
        self, recording: Recording, shape: ShapeState, arguments: Arguments, walk: Walk
    ) -> Any:
        walk.parent = recording.number
        outputs = recording.replay(arguments, walk.number, shape.copied_out)
        if self._debug:
            recording.arena.audit()
            recording.arena.poison()
        return outputs

    def _watch(
        self,
        graph: Graph,
        shape: ShapeState,
        arguments: Arguments,
        walk: Walk,
        borrower: Borrower | None,
    ) -> Any:
        warm_up = WarmUp(graph, self._clock, borrower)
        outputs, trace = warm_up.run(arguments, shape.owner, self._recorder.in_arena)
        walk.traces.append(trace)
        return outputs

    def _decline(self, graph: Graph, walk: Walk, reason: str | None) -> None:
        self._uncaptured += 1
        if self._limits.max_bytes is not None:
            walk.is_unbounded = True
        if reason is not None:
            graph.warn(reason)

    def _shape_objection(self, shapes: Shapes, shape: ShapeState) -> str | None:
        most = self._limits.max_shapes
        if shape.recorded or shape.calls == 1 or shapes.recorded < most:
            return None
        return f"{most} of its shapes are recorded already; pad the inputs, or raise max_shapes"

    def _borrower(self, arguments: Arguments, walk: Walk) -> Borrower | None:
        if self._limits.max_bytes is None:
            return None
        devices = {arguments.values[position].device for position in arguments.tensors()}
        for device, arena in self._recorder.arenas.items():
            if device in devices and arena.segments:
                arena.device.order(arena.segments)
                return Borrower(arena, walk.number)
        return None


class Wrapped:
    """A boxed callable that warms up, records, and from then on replays."""

    def __init__(self, graph: Graph, tree: Tree) -> None:
        self.tree = tree
        self._graph, self._shapes = graph, Shapes()
        self._boxed_call = True  # for AOTAutograd; on the instance, so `functools.wraps` copies it
        with tree._lock:
            tree._recorder.tables.add(self._shapes)

    def __call__(self, inputs: list[Any]) -> Any:
        return self.tree._call(self._graph, self._shapes, inputs)


def wrap(
    function: Boxed,
    *,
    tree: Tree | None = None,
    role: Role = "inference",
    name: str | None = None,
    opaque: bool | None = None,
) -> Wrapped:
    """Wraps `function`, which takes one list of inputs, so that it is recorded and replayed.

    Callables given one `tree` share its arena; by default each has its own, as `.tree`. `role`
    helps to find where steps begin. `opaque` says whether `function` runs kernels that torch's
    dispatcher does not see; by default the warm-up looks for signs of them.
    """
    if not callable(function):
        raise TypeError(f"{function!r} is not callable. Pass a function that takes one list.")
    if role not in get_args(Role):
        raise ValueError(f"role={role!r} is unknown. Use one of {', '.join(get_args(Role))}.")
    label = name or str(getattr(function, "__name__", type(function).__name__))
    return Wrapped(Graph(function, label, role, opaque), Tree() if tree is None else tree)


def _ambient_objection() -> str | None:
    if _torch.is_tracing():
        return "it is being traced"
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return "another CUDA graph is being captured"
    return None


def _positive(name: str, value: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ValueError(f"{name}={value!r} is not a whole number above 0. Pass one that is.")
    return value


def _lines(children: dict[int | None, list[Recording]]) -> Iterator[str]:
    stack = [(node, 0) for node in reversed(children.get(None, []))]
    while stack:
        node, depth = stack.pop()
        written = sum(stop - start for start, stop in node.writes)
        copied = sum(len(slot.members) for slot in node.staging.slots)
        yield (
            f"{'  ' * depth}#{node.number} {node.name}: replays {node.replays}, "
            f"bytes written {written}, inputs copied {copied}"
        )
        stack += [(child, depth + 1) for child in reversed(children.get(node.number, []))]
