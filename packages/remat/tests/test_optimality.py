"""The peak policy and its lower bound beside an exact MILP, on problems small enough for one."""

import numpy as np
import pytest
from problems import generated
from scipy.optimize import Bounds, LinearConstraint, milp

from tightfit_remat import Peak, frontier, plan

POLICY = Peak(cost="flops")


def fewest_flops(problem, budget, steps):
    """Over every schedule of at most `steps` ops. A storage is held if it is made or carried."""
    ops, size = problem.ops, np.array([s.bytes * (s.role == "value") for s in problem.storages])
    runs = np.arange(steps * len(ops)).reshape(steps, -1)
    carried = runs.size + np.arange((steps + 1) * len(ops)).reshape(steps + 1, -1)
    maker = {op.makes[0]: index for index, op in enumerate(ops)}
    weight = [size[op.makes[0]] for op in ops]
    rows, limits = [], []

    def at_most(limit, *terms):
        rows.append(np.zeros(runs.size + carried.size))
        for variables, factors in terms:
            rows[-1][variables] += factors
        limits.append(limit)

    for t in range(steps):
        at_most(1, (runs[t], 1))
        at_most(budget, (runs[t], weight), (carried[t], weight))
        for index, op in enumerate(ops):
            at_most(0, (carried[t + 1, index], 1), (carried[t, index], -1), (runs[t, index], -1))
            for read in set(op.reads) & set(maker):
                at_most(0, (runs[t, index], 1), (carried[t, maker[read]], -1))
    at_most(0, (carried[0], 1))
    at_most(-1, (carried[steps, maker[problem.gradients[0]]], -1))
    for index in range(len(ops)):
        at_most(-1, (runs[:, index], -1))
    cost = np.zeros(runs.size + carried.size)
    cost[runs] = [op.flops for op in ops]
    constraint = LinearConstraint(np.array(rows), -np.inf, limits)
    result = milp(cost, integrality=cost > 0, bounds=Bounds(0, 1), constraints=constraint)
    assert result.success
    return round(result.fun)


@pytest.mark.parametrize("seed", range(8))
def test_plans_are_near_the_optimum_and_the_bound_is_below_it(seed):
    problem = generated(seed, 4, plain=True)
    for point in frontier(problem, POLICY):
        chosen = plan(problem, point.peak, policy=POLICY)
        best = fewest_flops(problem, point.peak, len(chosen.schedule.ops) + 1)
        tie_break = chosen.cost - chosen.flops
        assert chosen.lower_bound - tie_break <= best + 1e-6
        assert best <= chosen.flops <= 1.03 * best
