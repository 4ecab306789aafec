import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tightfit_knapsack import Solution, solve_groups

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)


@st.composite
def instances(draw, heaviest):
    option = st.tuples(st.integers(0, heaviest), st.integers(-30, 30))
    groups = draw(st.lists(st.lists(option, min_size=1, max_size=4), max_size=5))
    weights = [[w for w, _ in group] for group in groups]
    values = [[v for _, v in group] for group in groups]
    return weights, values, draw(st.integers(sum(map(min, weights)), sum(map(max, weights))))


def totals(weights, values, chosen):
    return tuple(sum(g[i] for g, i in zip(t, chosen, strict=True)) for t in (weights, values))


def optimum(weights, values, capacity):
    choices = itertools.product(*(range(len(group)) for group in weights))
    return max(v for w, v in (totals(weights, values, c) for c in choices) if w <= capacity)


@seeded
@given(instances(50))
def test_the_choice_is_optimal(instance):
    weights, values, capacity = instance
    found = solve_groups(*instance)
    assert (found.weight, found.value) == totals(weights, values, found.chosen)
    assert found.weight <= capacity
    assert found.value == optimum(*instance)


@seeded
@given(instances(2**40), st.integers(5, 40))
def test_a_coarse_table_fits_and_keeps_its_error_bound(instance, resolution):
    weights, values, capacity = instance
    spare = capacity - sum(map(min, weights))
    found = solve_groups(*instance, resolution=resolution)
    assert totals(weights, values, found.chosen)[0] <= capacity
    assert found.value >= optimum(weights, values, capacity - spare * len(weights) / resolution)


def test_float_weights_work():
    assert solve_groups([[0.5, 0.1], [0.7, 0.2]], [[3, 0], [4, 0]], 0.9).chosen == (1, 0)


def test_a_group_may_have_hundreds_of_options():
    options = list(range(600))
    found = solve_groups([options, [0, 100]], [options, [0, 101]], 500)
    assert found == Solution((400, 1), 501, 500)


@pytest.mark.parametrize(
    ("weights", "values", "message"),
    [
        ([[4, 3], [2]], [[1, 0], [1]], "capacity is 4, but .* adds up to 5"),
        ([[1], []], [[1], []], "Group 1 is empty"),
        ([[1]], [], "1 groups and values has 0"),
        ([[1, 2]], [[1]], r"weights\[0\] has 2 entries"),
        ([[1, -2]], [[1, 1]], r"weights\[0\]\[1\] is -2"),
    ],
)
def test_bad_input_is_named(weights, values, message):
    with pytest.raises(ValueError, match=message):
        solve_groups(weights, values, 4)
