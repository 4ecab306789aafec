"""Inserts copies of forward ops into a problem's backward, each just before it is needed."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from tightfit_graph import Problem


def uses(
    problem: Problem, repeated: Collection[int], readers: Sequence[int], lasting: bool
) -> Iterator[tuple[int, list[int]]]:
    """Yields each of `readers` with the `repeated` ops that must run just before it.

    Unless `lasting`, a repeated result is reused only until a matrix product reads a different one.
    """
    makers = {storage: index for index in repeated for storage in problem.ops[index].makes}

    def sources(index: int) -> set[int]:
        return {makers[storage] for storage in problem.ops[index].reads if storage in makers}

    at_hand: set[int] = set()
    for reader in readers:
        read = sources(reader)
        missing = read - at_hand
        pending = list(missing)
        while pending:
            more = sources(pending.pop()) - missing - at_hand
            missing |= more
            pending += more
        yield reader, sorted(missing)
        if lasting:
            at_hand |= missing
        else:
            at_hand = read if read and problem.ops[reader].flops else at_hand | read


def with_copies(problem: Problem, repeated: Collection[int], lasting: bool) -> Problem:
    """Returns the problem with backward reading copies of `repeated`. Forward keeps its own."""
    storages, ops = list(problem.storages), list(problem.ops[: problem.boundary])
    latest: dict[int, int] = {}
    late: set[int] = set()
    draws = 0
    readers = [i for i in range(problem.boundary, len(problem.ops)) if i not in repeated]
    for reader, first in uses(problem, repeated, readers, lasting):
        for index in (*first, reader):
            op = problem.ops[index]
            op = replace(op, reads=tuple(latest.get(storage, storage) for storage in op.reads))
            if index != reader:
                made = op.makes
                if index < problem.boundary or not latest.keys().isdisjoint(made):
                    made = tuple(range(len(storages), len(storages) + len(made)))
                    storages += [problem.storages[storage] for storage in op.makes]
                latest.update(zip(op.makes, made, strict=True))
                draws += op.random  # A copy is a replay, which may come in any order.
                op = replace(op, makes=made, tag=None, random=False)
            if index != reader or not late.isdisjoint(op.reads):
                op = replace(op, side="backward", tag=None)
                late.update(op.makes)
            ops.append(op)
    states = (draws + 1) * problem.rng_state if draws else 0
    return replace(
        problem, storages=tuple(storages), ops=tuple(ops), constants=problem.constants + states
    )
