"""A problem as the arrays and lists that the policies work on."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tightfit_graph import Problem, Schedule
from tightfit_remat._arrays.costs import costs
from tightfit_remat._errors import ScheduleError

Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]


class Ragged:
    """Rows of different lengths, any sequence of which can be concatenated in one step."""

    def __init__(self, rows: Sequence[Sequence[int]]) -> None:
        self.lengths = np.array([len(row) for row in rows], np.int64)
        self._starts = np.cumsum(self.lengths) - self.lengths
        self._items = np.array([item for row in rows for item in row], np.int64)

    def gather(self, rows: Ints) -> tuple[Ints, Ints]:
        """Returns the rows' items, and for each item the position in `rows` that it came from."""
        lengths = self.lengths[rows]
        stops = np.cumsum(lengths)
        position = np.cumsum(np.bincount(stops, minlength=1)[:-1])  # Quicker than `np.repeat`.
        shift = self._starts[rows] - stops + lengths
        return self._items[np.arange(len(position)) + shift[position]], position


class Tables:
    """A problem as arrays, with three marker ops added so that one sequence is a whole schedule.

    `start` makes the inputs, `boundary_mark` reads the outputs and makes the tangents, and `end`
    reads the gradients.
    """

    def __init__(self, problem: Problem, cost: str) -> None:
        _refuse_conflicts(problem)
        self.problem = problem
        ops, storages = problem.ops, problem.storages
        self.start, self.boundary_mark, self.end = range(len(ops), len(ops) + 3)
        inputs = [index for index, storage in enumerate(storages) if storage.role == "input"]
        tangents = [index for index, storage in enumerate(storages) if storage.role == "tangent"]
        self.reads = [*(op.reads for op in ops), (), problem.outputs, problem.gradients]
        self.makes = [*(op.makes for op in ops), tuple(inputs), tuple(tangents), ()]
        self.all_reads, self.all_makes = Ragged(self.reads), Ragged(self.makes)
        self.edges = self.all_reads.gather(np.arange(len(self.reads)))
        """Each read in the graph: its storage, and its op."""
        self.maker = [0] * len(storages)
        self.readers: list[list[int]] = [[] for _ in storages]
        for index in range(self.end + 1):
            for storage in self.makes[index]:
                self.maker[storage] = index
            for storage in self.reads[index]:
                self.readers[storage].append(index)

        def per_op(values: list[bool], marks: bool = False) -> Flags:
            return np.array([*values, marks, marks, marks], bool)

        self.once = per_op([bool(op.once) or op.tag == "save" for op in ops], marks=True)
        self.random = per_op([op.random for op in ops])
        self.fusible = per_op([op.fusion is not None for op in ops])
        self.writes = per_op([bool(op.overwrites) for op in ops])
        self.forward = per_op([op.side == "forward" for op in ops])
        self.backward = per_op([op.side == "backward" for op in ops])
        self.workspace = np.array([*(op.workspace for op in ops), 0, 0, problem.epilogue], np.int64)
        self.flops = np.array([*(op.flops for op in ops), 0, 0, 0], np.int64)

        self.bytes = np.array([storage.bytes for storage in storages], np.int64)
        self.volatile = np.array([storage.volatile for storage in storages], bool)
        self.movable = np.array([storage.movable for storage in storages], bool)
        self.inline = per_op([op.fusion == "inline" for op in ops])[self.maker]
        self.never_saved = per_op([op.tag == "recompute" for op in ops])[self.maker]
        self.exposed = np.zeros(len(storages), bool)
        self.exposed[[*inputs, *problem.outputs]] = True
        self.overwritten = np.zeros(len(storages), bool)
        self.overwritten[[storage for op in ops for storage in op.overwrites]] = True
        self.overwritten[[*inputs, *tangents, *problem.outputs]] = False
        self.saving_bytes = np.where(self.exposed & ~self.volatile, 0, self.bytes)
        """For each storage: the extra bytes that saving it for backward takes."""

        handovers, place = problem.handovers, {s: i for i, s in enumerate(problem.gradients)}
        self.handed = np.array([place[each.gradient] - len(place) for each in handovers], np.int64)
        """For each handover: where `end` reads its gradient, counted back from the last read."""
        self.handed_weight = np.array([each.weight for each in handovers], np.int64)
        self.handed_workspace = np.array([each.workspace for each in handovers], np.int64)
        self.dropped = np.array([not each.stays for each in handovers], bool)

        prices = costs(problem, cost)
        self.op_cost = np.append(prices.op, [0, 0, 0])
        self.store_cost, self.load_cost = prices.store, prices.load
        self.op_seconds = np.append(prices.seconds, [0, 0, 0])
        self.transfer_cost, self.cost_of_a_second = prices.transfer, prices.of_a_second

    def schedule(self, sequence: NDArray[np.integer]) -> Schedule:
        boundary = int(np.flatnonzero(sequence == self.boundary_mark)[0]) - 1
        return Schedule(tuple(sequence[sequence < self.start].tolist()), boundary)

    def sequence(self, schedule: Schedule) -> Ints:
        ops, boundary = schedule.ops, schedule.boundary
        return np.array(
            [self.start, *ops[:boundary], self.boundary_mark, *ops[boundary:], self.end], np.int64
        )


def _refuse_conflicts(problem: Problem) -> None:
    clashes = [op for op in problem.ops if op.tag == "recompute" and op.once]
    if clashes:
        lines = [f"  {op.name} ({op.target}, {op.source}): {op.once}" for op in clashes]
        raise ScheduleError(
            "These ops are tagged MUST_RECOMPUTE, but can run only once:\n"
            + "\n".join(lines)
            + "\nReturn PREFER_RECOMPUTE or MUST_SAVE for them from the checkpoint policy."
        )
