"""What a schedule saves, recomputes, tiles, gathers again and offloads, and why."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from tightfit_graph import Op, Problem, Schedule
from tightfit_report._units import format_flops

Action = Literal["kept", "recomputed", "split", "gathered again", "parked"]
ACTIONS: tuple[Action, ...] = ("kept", "recomputed", "split", "gathered again", "parked")


@dataclass(frozen=True, slots=True)
class Decision:
    """The values of one op, module and source line that are treated alike."""

    action: Action
    what: str
    module: str
    source: str
    why: str
    count: int
    """The number of values kept, or of runs of the op."""
    bytes: int
    """The bytes that are saved, recomputed, produced by a tiled op, gathered again or offloaded."""
    flops: int = 0
    """The FLOPs that the repeated runs add to the step."""


def decisions(problem: Problem, schedule: Schedule) -> tuple[Decision, ...]:
    """Returns the schedule's decisions, in the order of `ACTIONS` and then largest first."""
    merged: dict[Decision, Decision] = {}
    rows = *_kept(problem, schedule), *_repeated(problem, schedule), *_split(problem)
    for row in (*rows, *_parked(problem, schedule)):
        key = replace(row, count=0, bytes=0, flops=0)
        old = merged.get(key, key)
        merged[key] = replace(
            old,
            count=old.count + row.count,
            bytes=old.bytes + row.bytes,
            flops=old.flops + row.flops,
        )
    return tuple(sorted(merged.values(), key=lambda row: (ACTIONS.index(row.action), -row.bytes)))


def _kept(problem: Problem, schedule: Schedule) -> Iterator[Decision]:
    forward = [problem.ops[index] for index in schedule.ops[: schedule.boundary]]
    makers, names = {made: op for op in forward for made in op.makes}, {op.name for op in forward}
    readers: dict[int, str] = {}
    places: dict[int, Op] = {}  # An input has no maker, so its first reader stands in.
    remade = {t.storage for t in schedule.transfers if t.sent <= schedule.boundary <= t.needed}
    for index in schedule.ops[schedule.boundary :]:
        op = problem.ops[index]
        reader = f"{'the repeated' if op.name in names else 'the backward'} {op.target} reads it"
        readers |= {read: reader for read in op.reads if read not in remade and read not in readers}
        places |= {read: op for read in op.reads if read not in places}
        remade.update(op.makes)
    readers |= {g: "backward returns it" for g in problem.gradients if g not in remade}

    for index, reader in readers.items():
        storage, maker = problem.storages[index], makers.get(index)
        is_callers = storage.role == "input" or index in problem.outputs
        if is_callers and storage.volatile:
            what = f"snapshot of {storage.name}"
            why = f"{reader}, and the caller may write to the original first"
        elif maker and not is_callers:
            what, why = maker.target, reader + _obstacle(maker)
        else:
            continue
        place = maker or places.get(index)
        module, source = (place.module, place.source) if place else ("", "")
        if storage.bytes:
            yield Decision("kept", what, module, source, why, 1, int(storage.bytes))


def _obstacle(op: Op) -> str:
    """Returns the clause that says why an op's result is not recomputed."""
    if op.once:
        return f", and its op runs once: {op.once}"
    if op.tag == "save":
        return ", and your checkpoint policy saves it"
    if op.gathers:
        return ", and keeping it saves a second gather"
    if op.flops:
        return f", and recomputing it would take {format_flops(int(op.flops))}"
    return ", and the plan has room for it"


def _repeated(problem: Problem, schedule: Schedule) -> Iterator[Decision]:
    """Yields the repeated ops. Ops of one name are copies, so each after the first repeats."""
    firsts: dict[str, Op] = {}
    runs: Counter[str] = Counter()
    repeats: dict[int, str] = {}  # for each storage whose latest copy is a repeat's, that op
    needed_by: dict[str, str] = {}
    for op in (problem.ops[index] for index in schedule.ops):
        if op.name in firsts:
            repeats |= dict.fromkeys(op.makes, op.name)
            runs[op.name] += 1
            continue
        firsts[op.name] = op
        for read in repeats.keys() & op.reads:
            needed_by.setdefault(repeats[read], op.target)

    for name, again in runs.items():
        op = firsts[name]
        why = "another recomputed value is computed from it"
        if op.tag == "recompute" and op.gathers:
            why = "a gathered parameter is not kept"
        elif op.tag == "recompute":
            why = "it is checkpointed, or made from a sharded parameter"
        elif name in needed_by:
            why = f"its memory is free until {needed_by[name]} needs it"
        why += "; the same random numbers are replayed" if op.random else ""
        size, flops = int(op.gathers) or _result_bytes(problem, op), again * int(op.flops)
        action: Action = "gathered again" if op.gathers else "recomputed"
        yield Decision(action, op.target, op.module, op.source, why, again, again * size, flops)


def _split(problem: Problem) -> Iterator[Decision]:
    ops = [(op, op.chunk + 1) for op in problem.ops if op.chunk is not None]
    counts = {(op.module, op.source): count for op, count in sorted(ops, key=lambda each: each[1])}
    for op, _ in ops:
        what = "heads" if "attention" in op.target else "rows"
        why = f"it runs in {counts[op.module, op.source]} chunks of {what}, one at a time"
        yield Decision("split", op.target, op.module, op.source, why, 1, _result_bytes(problem, op))


def _parked(problem: Problem, schedule: Schedule) -> Iterator[Decision]:
    makers = {made: op for op in problem.ops for made in op.makes}
    for each in schedule.transfers:
        op, size = makers[each.storage], int(problem.storages[each.storage].bytes)
        sides = ("backward", "forward")
        start, end = sides[each.sent <= schedule.boundary], sides[each.needed < schedule.boundary]
        why = f"it waits on the host from its last use in {start} to its next in {end}"
        yield Decision("parked", op.target, op.module, op.source, why, 1, size)


def _result_bytes(problem: Problem, op: Op) -> int:
    return sum(int(problem.storages[made].bytes) for made in op.makes)
