"""Builds a deep model's problem from that of its first few layers, by repeating one layer's ops.

Tracing takes most of the time of planning a deep model. A layer has one run of ops in forward and
one in backward. Comparing two adjacent layers op by op shows whether each value that a layer reads
is its own, a neighbour's or shared by all. Any other pattern raises `UnrepeatableError`.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from tightfit_graph import Op, Problem

_TRACED = 4
"""Units to trace: two middle ones to compare, and the first and the last, which often differ."""
_REPEATED = 2


class UnrepeatableError(ValueError):
    """The graph is not a chain of equal layers."""


@dataclass(frozen=True)
class Stack:
    """A model's list of repeated layers."""

    name: str
    """The list's name, as it appears in a module path."""
    layers: int
    period: int = 1
    """The number of layers in the repeating unit. It is over 1 where kinds of layer alternate."""

    @property
    def traced(self) -> int:
        return _TRACED * self.period

    def unit_of(self, op: Op) -> int | None:
        found = re.search(self._index, op.module)
        return int(found[0]) // self.period if found else None

    def moved(self, op: Op, units: int) -> str:
        return re.sub(
            self._index, lambda m: str(int(m[0]) + units * self.period), op.module, count=1
        )

    @property
    def _index(self) -> str:
        return rf"(?<=\b{re.escape(self.name)}\.)\d+"


def deepened(problem: Problem, stack: Stack) -> Problem:
    """Returns the whole model's problem, given one of `stack.traced` layers and integer sizes."""
    forward, backward = range(problem.boundary), range(problem.boundary, len(problem.ops))
    units = [stack.unit_of(op) for op in problem.ops]
    before, first, last = (_start(units, forward, _REPEATED + i) for i in (-1, 0, 1))
    start, stop = (_start(units, backward, _REPEATED - i) for i in (0, 1))
    chain = _Chain(
        problem,
        unit=[*range(first, last), *range(start, stop)],
        earlier=[*range(before, first), *range(stop, min(2 * stop - start, len(units)))],
        later=range(last, start),
        added=(stack.layers - stack.traced) // stack.period,
    )
    copies = range(chain.added + 1)

    def placed(indices: Iterable[int], copy: int, find: Callable[[int, int], int]) -> list[Op]:
        return [_moved(problem.ops[i], copy, find, stack, i in chain.later) for i in indices]

    ops = [*problem.ops[:first]]
    ops += (op for copy in copies for op in placed(range(first, last), copy, chain.seen_by_unit))
    ops += placed(chain.later, chain.added, chain.own)
    for copy in reversed(copies):
        ops += placed(range(start, stop), copy, chain.seen_by_unit)
    handovers = (
        replace(each, gradient=chain.own(each.gradient, copy), weight=chain.own(each.weight, copy))
        for each in problem.handovers
        for copy in (copies if each.gradient in chain.owned else [0])
    )
    deep = replace(
        problem,
        storages=problem.storages
        + tuple(
            replace(problem.storages[s], name=f"{problem.storages[s].name}@{copy}")
            for copy in copies[1:]
            for s in chain.owned
        ),
        ops=(*ops, *problem.ops[stop:]),
        boundary=problem.boundary + chain.added * (last - first),
        outputs=chain.with_copies(problem.outputs),
        gradients=chain.with_copies(problem.gradients),
        handovers=tuple(handovers),
    )
    if len({each.weight for each in deep.handovers}) != len(deep.handovers):
        raise UnrepeatableError("a layer makes the gradient of another's weight")
    return deep


class _Chain:
    """The storages of one unit and of its copies. Copy 0 is the unit itself."""

    def __init__(
        self, problem: Problem, unit: list[int], earlier: list[int], later: range, added: int
    ) -> None:
        self.later, self.added, self._count = later, added, len(problem.storages)
        self._next = _counterparts(problem, earlier, unit)
        self._previous = {own: theirs for theirs, own in self._next.items()}
        makers = {s: i for i, op in reversed([*enumerate(problem.ops)]) for s in op.reads}
        makers |= {s: i for i, op in enumerate(problem.ops) for s in op.makes}
        inside = set(unit)
        owned = (s for s, theirs in self._previous.items() if s != theirs and makers[s] in inside)
        self.owned = {storage: place for place, storage in enumerate(sorted(owned))}
        """The storages that the unit produces, and the weights that it is the first to read."""

        def read_by(indices: Iterable[int]) -> set[int]:
            return {s for i in indices for s in problem.ops[i].reads}

        taken = {self._next.get(s) for s in read_by(unit) - self.owned.keys()} & self.owned.keys()
        rest = set(range(len(problem.ops))).difference(unit, earlier, later)
        skips = read_by(rest) & self.owned.keys()
        skips |= read_by(later) & {self._previous[storage] for storage in self.owned}
        if skips or taken != read_by(later) & self.owned.keys():
            raise UnrepeatableError("more than a layer's neighbours read its values")

    def own(self, storage: int, copy: int) -> int:
        if not copy or storage not in self.owned:
            return storage
        return self._count + (copy - 1) * len(self.owned) + self.owned[storage]

    def seen_by_unit(self, storage: int, copy: int) -> int:
        if storage in self.owned or self._previous[storage] == storage:
            return self.own(storage, copy)
        if (following := self._next.get(storage, -1)) in self.owned:
            return self.own(following, copy - 1) if copy else storage
        if (previous := self._previous[storage]) in self.owned:
            return self.own(previous, copy + 1) if copy < self.added else storage
        raise UnrepeatableError("a layer reads the values of one that is not its neighbour")

    def with_copies(self, storages: Iterable[int]) -> tuple[int, ...]:
        counts = ((s, self.added * (s in self.owned) + 1) for s in storages)
        return tuple(self.own(s, copy) for s, count in counts for copy in range(count))


def _start(units: Sequence[int | None], side: range, unit: int) -> int:
    for index in side:
        if units[index] == unit:
            return index
    raise UnrepeatableError("a layer has no op of its own in forward, or none in backward")


def _counterparts(problem: Problem, earlier: list[int], unit: list[int]) -> dict[int, int]:
    """Maps each storage of the `earlier` ops to the storage in the same role in `unit`."""
    theirs, own = ([problem.ops[i] for i in indices] for indices in (earlier, unit))
    if [_form(problem, op) for op in theirs] != [_form(problem, op) for op in own] or not own:
        raise UnrepeatableError("two neighbouring layers run different ops")
    used = ([s for op in ops for s in (*op.reads, *op.makes)] for ops in (theirs, own))
    pairs = set(zip(*used, strict=True))
    if not len(pairs) == len({a for a, _ in pairs}) == len({b for _, b in pairs}):
        raise UnrepeatableError("two neighbouring layers are wired differently")
    return dict(pairs)


def _form(problem: Problem, op: Op) -> object:
    sizes = ([problem.storages[s].bytes for s in each] for each in (op.reads, op.makes))
    return op.target, op.flops, op.workspace, op.fusion, op.tag, *sizes


def _moved(op: Op, copy: int, find: Callable[[int, int], int], stack: Stack, is_later: bool) -> Op:
    def found(storages: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(find(storage, copy) for storage in storages)

    return replace(
        op,
        name=op.name if is_later or not copy else f"{op.name}@{copy}",
        module=stack.moved(op, copy),
        reads=found(op.reads),
        makes=found(op.makes),
        overwrites=found(op.overwrites),
    )
