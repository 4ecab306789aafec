"""Rewrites a `Problem` to follow ZeRO-3's rule: a gathered parameter is not kept for backward.

It works through the constraints that every policy already obeys, so it composes with all of them.
A value is *derived* if it comes from sharded parameters with no activation and no matrix product:
padding, the gather itself, a cast, a transposed copy. Views own nothing, and are never saved.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Literal

from tightfit_graph import Problem, Schedule
from tightfit_remat._gathers.checkpointed import pin_collectives
from tightfit_remat._gathers.copies import uses, with_copies

Mode = Literal["auto", "always", "never"]
_MODES = ("auto", "always", "never")


def regather(problem: Problem, mode: Mode = "auto", *, sharded: Collection[int] = ()) -> Problem:
    """Returns the same step, where gathered parameters need not or may not be kept for backward.

    A gather inside the graph becomes one more recomputation under `auto`, and under `always` is
    repeated just before each use. `sharded` are the positions, among the problem's inputs, of
    parameters that an engine gathers outside the graph. Backward reads those again under both
    modes, and nothing derived from them is saved. Plan, check and emit with the result.

    In every mode, any other collective that the user checkpointed is repeated at a fixed place.
    """
    if mode not in _MODES:
        raise ValueError(f"There is no regather mode {mode!r}. Use one of {', '.join(_MODES)}.")
    inputs = [index for index, storage in enumerate(problem.storages) if storage.role == "input"]
    if unknown := [position for position in sharded if position not in range(len(inputs))]:
        raise ValueError(
            f"There is no input {unknown[0]!r} to be sharded: the graph has {len(inputs)}. "
            "Give positions among the forward's inputs, counted from 0."
        )
    problem = pin_collectives(problem)
    if mode == "never" or not (sharded or any(op.gathers for op in problem.ops)):
        return problem
    overwritten = {storage for op in problem.ops for storage in op.overwrites}
    emptied = {inputs[position] for position in sharded} - overwritten
    problem = replace(
        problem,
        storages=tuple(
            replace(storage, volatile=False) if index in emptied else storage
            for index, storage in enumerate(problem.storages)
        ),
        ops=tuple(replace(op, once=None) if op.gathers else op for op in problem.ops),
    )
    derived = _derived(problem, emptied, with_gathers=mode == "always")
    ops = (replace(op, tag="recompute") if i in derived else op for i, op in enumerate(problem.ops))
    return with_copies(replace(problem, ops=tuple(ops)), derived, lasting=False)


def gathering_at_each_use(problem: Problem, schedule: Schedule) -> Schedule:
    """Returns the schedule with backward gathering each weight again before each use.

    It serves policies that run an op at most once in backward. Recomputing a whole forward would
    otherwise leave all the parameters gathered at once.
    """
    backward = schedule.ops[schedule.boundary :]
    if not any(problem.ops[index].gathers for index in backward):
        return schedule
    derived = _derived(problem, (), with_gathers=True).intersection(backward)
    readers = [index for index in backward if index not in derived]
    runs = uses(problem, derived, readers, lasting=False)
    ops = [op for index, first in runs for op in (*first, index)]
    return Schedule((*schedule.ops[: schedule.boundary], *ops), schedule.boundary)


def _derived(problem: Problem, emptied: Collection[int], with_gathers: bool) -> set[int]:
    """Returns the ops that produce derived values, except values that the step returns anyway."""
    returned = {*problem.outputs, *problem.gradients}
    constant = {i for i, s in enumerate(problem.storages) if s.role == "input" and s.bytes == 0}
    sharded = set(emptied)
    derived: set[int] = set()
    for index, op in enumerate(problem.ops):
        is_light = not (op.once or op.random or op.flops or op.overwrites or op.tag == "save")
        if not is_light or not returned.isdisjoint(op.makes) or (op.gathers and not with_gathers):
            continue
        if not op.gathers and constant.issuperset(op.reads):
            constant.update(op.makes)
        elif op.gathers or all(storage in sharded or storage in constant for storage in op.reads):
            sharded.update(op.makes)
            derived.add(index)
    makers = {storage: index for index, op in enumerate(problem.ops) for storage in op.makes}
    pending = [index for index in derived if problem.ops[index].gathers]
    while pending:  # Add the ops that prepare a shard for its gather: padding and casts.
        reads = (s for s in problem.ops[pending.pop()].reads if s not in returned)
        sources = {makers[storage] for storage in reads if storage in makers} - derived
        derived |= sources
        pending += sources
    return derived
