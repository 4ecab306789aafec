import itertools
import math
import random
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tightfit_knapsack import solve

TABLES = ["dp", "hirschberg"]
SOLVERS = [*TABLES, "greedy", "ilp"]
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)


@st.composite
def instances(draw, weight, value):
    items = draw(st.lists(st.tuples(weight, value), max_size=9))
    weights, values = [w for w, _ in items], [v for _, v in items]
    some = sum(w for w in weights if draw(st.booleans()))
    return weights, values, max(some + draw(st.sampled_from([-1, 0, 1])), 0)


small = instances(st.integers(0, 40), st.integers(0, 40))
awkward = instances(
    st.integers(0, 2**70) | st.integers(2**40, 2**40 + 3) | st.floats(0, 1e12), st.floats(0, 1e15)
)


def subsets(count):
    return (s for k in range(count + 1) for s in itertools.combinations(range(count), k))


def optimum(weights, values, capacity):
    best = [0] * (capacity + 1)
    for weight, value in zip(weights, values, strict=True):
        for room in range(capacity, weight - 1, -1):
            best[room] = max(best[room], best[room - weight] + value)
    return best[capacity]


@pytest.mark.parametrize(
    ("solver", "share"), [("dp", 1), ("hirschberg", 1), ("ilp", 0.9999), ("greedy", 0.5)]
)
@seeded
@given(small)
def test_each_solver_reaches_its_stated_share_of_the_optimum(solver, share, instance):
    assert solve(*instance, solver).value >= share * optimum(*instance)


@pytest.mark.parametrize("solver", SOLVERS)
@seeded
@given(awkward)
def test_no_solver_exceeds_the_capacity_in_exact_arithmetic(solver, instance):
    weights, values, capacity = instance
    found = solve(weights, values, capacity, solver)
    assert sum(Fraction(weights[i]) for i in found.chosen) <= Fraction(capacity)
    assert found.weight == pytest.approx(sum(weights[i] for i in found.chosen))
    assert found.value == pytest.approx(sum(values[i] for i in found.chosen))
    assert list(found.chosen) == sorted(set(found.chosen))


@pytest.mark.parametrize("solver", TABLES)
@seeded
@given(instances(st.integers(0, 10**9), st.integers(0, 99)), st.integers(1, 40))
def test_a_coarse_table_keeps_its_error_bound(solver, instance, resolution):
    weights, values, capacity = instance
    promised = max(
        sum(values[i] for i in subset)
        for subset in subsets(len(weights))
        if sum(weights[i] for i in subset) * resolution <= capacity * (resolution - len(subset))
    )
    assert solve(*instance, solver, resolution=resolution).value >= promised


@pytest.mark.parametrize("solver", TABLES)
@pytest.mark.parametrize("unit", [1, 3 * 2**30, 0.125])
@pytest.mark.parametrize("bonus", [0, 10])
def test_tables_are_exact_on_many_correlated_items_in_any_unit(solver, unit, bonus):
    rng = random.Random(bonus)
    weights = [rng.randint(20, 60) for _ in range(200)]
    values = [weight + bonus + rng.randint(0, 1) for weight in weights]
    found = solve([w * unit for w in weights], values, 1501 * unit, solver)
    assert found.value == optimum(weights, values, 1501)


def test_hirschberg_needs_only_a_few_rows_of_memory():
    # Equal densities and an odd capacity leave every item for the table to decide.
    weights = [2 * w for w in random.Random(0).choices(range(100, 200), k=1500)]
    columns = 40_000
    tracemalloc.start()
    try:
        found = solve(weights, weights, 2 * columns + 1, "hirschberg")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert found.value == 2 * columns
    assert peak < 8 * (8 * columns)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(
    ("weights", "values", "capacity", "chosen"),
    [
        ([], [], 5, ()),
        ([0, 1, 0.0], [1, 9, 2], 0, (0, 2)),
        ([1, 2], [1, 0], 10**30, (0, 1)),
        ([1, 100], [2, 100], 100, (1,)),
        ([0.1, 0.2], [1, 2], 0.3, (1,)),
        ([2**40, 2**40 + 1], [2, 3], 2**41, (1,)),
        (np.array([3, 2, 2]), np.array([1, 2, 2], dtype=np.float32), np.int64(4), (1, 2)),
    ],
)
def test_edge_cases(solver, weights, values, capacity, chosen):
    assert solve(weights, values, capacity, solver).chosen == chosen


def test_ilp_warns_and_still_fits_when_it_runs_out_of_time():
    weights = random.Random(0).choices(range(10**6, 10**7), k=300)
    values = [weight + 10**5 for weight in weights]
    with pytest.warns(RuntimeWarning, match="Raise time_limit"):
        found = solve(weights, values, 10**8, "ilp", time_limit=0)
    assert found.weight <= 10**8
    assert found.value >= solve(weights, values, 10**8, "greedy").value


@pytest.mark.parametrize(
    ("weights", "values", "capacity", "error", "message"),
    [
        ([1, -2], [1, 1], 3, ValueError, r"weights\[1\] is -2, but must not be negative"),
        ([1], [-1.5], 3, ValueError, r"values\[0\] is -1.5"),
        ([math.nan], [1], 3, ValueError, r"weights\[0\] is nan, but must be finite"),
        ([1], [math.inf], 3, ValueError, r"values\[0\] is inf"),
        ([1], [1], -1, ValueError, "capacity is -1"),
        ([1], [1], math.nan, ValueError, "capacity is nan"),
        ([1, 2], [1], 3, ValueError, "2 entries and values has 1"),
        (["1"], [1], 3, TypeError, "must be a number"),
        (1, [1], 3, TypeError, "Pass a list"),
    ],
)
def test_bad_input_is_named(weights, values, capacity, error, message):
    with pytest.raises(error, match=message):
        solve(weights, values, capacity)


@pytest.mark.parametrize(
    ("solver", "option"),
    [("dp", "resolution"), ("hirschberg", "resolution"), ("ilp", "time_limit")],
)
def test_a_bad_option_is_named(solver, option):
    with pytest.raises(ValueError, match=f"{option} is -1"):
        solve([1], [1], 1, solver, **{option: -1})
