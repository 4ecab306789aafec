"""Fixes where checkpointed collectives are recomputed, so that no policy can move them.

A collective that carries activations needs every rank at the same point of its backward. So it is
repeated as eager checkpointing would: once, before the first op that needs it in traced order. That
depends on neither sizes nor budgets, and so is the same on every rank.
"""

from dataclasses import replace

from tightfit_graph import Problem
from tightfit_remat._gathers.copies import with_copies

_WHY = "every rank must run it at the same point"


def pin_collectives(problem: Problem) -> Problem:
    loose = {op.name for op in problem.ops if op.collective and not (op.once or op.gathers)}
    if not loose:
        return problem
    repeated, results = set(), set[int]()
    for index, op in enumerate(problem.ops[: problem.boundary]):
        may_copy = (
            op.tag == "recompute" and not op.once and {*op.makes}.isdisjoint(problem.gradients)
        )
        if may_copy and (op.name in loose or not results.isdisjoint(op.reads)):
            repeated.add(index)
            results.update(op.makes)
    problem = with_copies(problem, repeated, lasting=True)
    ops = (
        replace(op, once=_WHY, tag=None, side="forward" if index < problem.boundary else "backward")
        if op.name in loose
        else op
        for index, op in enumerate(problem.ops)
    )
    return replace(problem, ops=tuple(ops))
