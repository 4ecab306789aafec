"""The checker: proves that a schedule computes what the joint graph computes.

It shares no code with any policy. Each storage is produced by one op and never changes. So an op
reads the traced values exactly when each of its inputs has been produced and not since overwritten,
and each recomputed op gives the same result as its first run.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable

from tightfit_graph import Op, Problem, Schedule
from tightfit_remat._errors import ScheduleError
from tightfit_remat._simulate import simulate


def check(
    problem: Problem, schedule: Schedule, budget: int | None = None, *, peak: int | None = None
) -> None:
    """Raises `ScheduleError` at the first fault.

    `peak` is this schedule's peak as the compiler reports it. Without it the peak is simulated.
    """
    _check_shape(problem, schedule)
    _check_reads(problem, schedule)
    _check_counts(problem, schedule)
    _check_order(problem, schedule)
    _check_cuts(problem, schedule)
    _check_transfers(problem, schedule)
    if budget is not None:
        peak = simulate(problem, schedule).peak if peak is None else peak
        if peak > budget:
            raise ScheduleError(f"The schedule peaks at {peak} bytes, over the budget of {budget}.")


def _check_shape(problem: Problem, schedule: Schedule) -> None:
    if not 0 <= schedule.boundary <= len(schedule.ops):
        raise ScheduleError(
            f"The boundary is {schedule.boundary}, outside the schedule's {len(schedule.ops)} ops."
        )
    if unknown := [index for index in schedule.ops if not 0 <= index < len(problem.ops)]:
        raise ScheduleError(f"There is no op {unknown[0]}: the problem has {len(problem.ops)}.")


def _check_reads(problem: Problem, schedule: Schedule) -> None:
    storages = problem.storages
    made = {index for index, storage in enumerate(storages) if storage.role == "input"}
    overwritten: dict[int, Op] = {}
    dropped: dict[int, Op] = {}

    def read(reader: str, indices: Iterable[int]) -> None:
        for index in indices:
            name = storages[index].name
            if index not in made:
                raise ScheduleError(f"{reader} reads {name} before it exists.")
            if index in overwritten:
                raise ScheduleError(
                    f"{reader} reads {name} after {overwritten[index].name} wrote it."
                )
            if index in dropped:
                raise ScheduleError(
                    f"{reader} reads the forward's {name}, but {dropped[index].name} is tagged to "
                    "be recomputed."
                )

    def run(ops: Iterable[int]) -> None:
        for op in (problem.ops[index] for index in ops):
            read(op.name, op.reads)
            overwritten.update(dict.fromkeys(op.overwrites, op))
            made.update(op.makes)
            for index in op.makes:
                dropped.pop(index, None)

    forward = schedule.ops[: schedule.boundary]
    run(forward)
    read("The forward's result", problem.outputs)
    for index, storage in enumerate(storages):
        if storage.role == "tangent":
            made.add(index)
        elif storage.volatile:  # From here on its readers get the snapshot.
            overwritten.pop(index, None)
    for op in (problem.ops[index] for index in forward):
        if op.tag == "recompute":
            dropped.update(dict.fromkeys(op.makes, op))
    run(schedule.ops[schedule.boundary :])
    read("The backward's result", problem.gradients)


def _check_counts(problem: Problem, schedule: Schedule) -> None:
    runs = Counter(schedule.ops)
    in_forward = set(schedule.ops[: schedule.boundary])
    for index, op in enumerate(problem.ops):
        if op.once and runs[index] != 1:
            raise ScheduleError(f"{op.name} runs {runs[index]} times, not once, though {op.once}.")
        if op.tag == "save" and runs[index] > 1:
            raise ScheduleError(
                f"{op.name} runs {runs[index]} times, though it is tagged to be saved."
            )
        if op.random and not runs[index]:
            raise ScheduleError(f"{op.name} never runs, so later random ops draw other numbers.")
        if op.side == "backward" and index in in_forward:
            raise ScheduleError(f"{op.name} runs in forward, but belongs to backward.")
        if op.side == "forward" and (op.once or op.random) and index not in in_forward:
            raise ScheduleError(f"{op.name} runs in backward, but belongs to forward.")


def _check_order(problem: Problem, schedule: Schedule) -> None:
    """Checks that side effects and first random draws keep their order. Later draws replay."""
    firsts = [
        i for i in dict.fromkeys(schedule.ops) if problem.ops[i].once or problem.ops[i].random
    ]
    for got, due in zip(firsts, sorted(firsts), strict=True):
        if got != due:
            raise ScheduleError(
                f"{problem.ops[got].name} runs before {problem.ops[due].name}, but effects and "
                "random draws must keep their traced order."
            )


def _check_cuts(problem: Problem, schedule: Schedule) -> None:
    """Checks that each gradient is handed over once, after its and its weight's last use."""
    waiting = {each.gradient: each for each in problem.handovers}
    last_use: dict[int, int] = dict.fromkeys(
        set(problem.gradients) - set(waiting), len(schedule.ops)
    )
    for position, op in reversed(list(enumerate(problem.ops[index] for index in schedule.ops))):
        for index in (*op.reads, *op.makes):
            last_use.setdefault(index, position)
    earliest = schedule.boundary + 1
    for position, gradients in schedule.cuts:
        if not earliest <= position <= len(schedule.ops):
            raise ScheduleError(f"The cut at {position} is out of order, or not in the backward.")
        earliest = position + 1
        for gradient in gradients:
            if (handover := waiting.pop(gradient, None)) is None:
                raise ScheduleError(f"Storage {gradient} is no gradient that waits for a cut.")
            for index in (gradient, handover.weight):
                if last_use.get(index, 0) >= position:
                    raise ScheduleError(
                        f"The gradient of {problem.storages[handover.weight].name} is handed over "
                        f"before the last use of {problem.storages[index].name}."
                    )


def _check_transfers(problem: Problem, schedule: Schedule) -> None:
    """Checks that an offloaded value exists when it is sent, and is unused until it is back."""
    if not schedule.transfers:
        return
    uses, back = defaultdict[int, list[int]](list), dict[int, int]()
    for position, op in enumerate(problem.ops[index] for index in schedule.ops):
        for index in (*op.reads, *op.makes):
            uses[index].append(position)
    returned, turn = {*problem.outputs, *problem.gradients}, schedule.boundary
    for each in sorted(schedule.transfers, key=lambda each: each.sent):
        storage = problem.storages[each.storage] if each.storage in uses else None
        if not (storage and storage.movable) or each.storage in returned or not problem.link:
            raise ScheduleError(f"Storage {each.storage} is no value that may be parked.")
        if not each.sent <= each.freed <= each.fetched <= each.needed < len(schedule.ops):
            raise ScheduleError(f"The transfer of {storage.name} is out of order: {each}.")
        if each.sent <= turn < each.freed or each.fetched < turn <= each.needed:
            raise ScheduleError(f"{storage.name} is being copied between forward and backward.")
        used = uses[each.storage]
        if each.sent <= max(used[0], back.get(each.storage, 0)):
            raise ScheduleError(f"{storage.name} is sent before it exists, or before it is back.")
        if (first := bisect_left(used, each.sent)) < bisect_left(used, each.needed):
            user = problem.ops[schedule.ops[used[first]]]
            raise ScheduleError(f"{user.name} uses {storage.name} while that is parked.")
        back[each.storage] = each.needed
    most, room = max(simulate(problem, schedule).parked), problem.link.room if problem.link else 0
    if most > room:
        raise ScheduleError(f"The schedule parks {most} bytes, and the host has room for {room}.")
