"""Choosing a plan by a compiler's account, and when rewrites are worth reading."""

import random
from contextlib import suppress

import pytest
from problems import Sketch, chain, generated

from tightfit_remat import BudgetError, Peak, Variant, frontier, plan, simulate


@pytest.mark.parametrize(("error", "questions"), [(-300, 4), (0, 1), (250, 4), (700, 8)])
def test_the_plan_is_corrected_against_the_compilers_timeline(error, questions):
    problem, asked = chain(40), []

    def timeline(schedule):
        asked.append(schedule)
        return [simulate(problem, schedule).peak + error, 0]

    chosen = plan(problem, 2000, timeline=timeline)
    assert chosen.cost == plan(problem, 2000 - error).cost
    assert chosen.peak == simulate(problem, chosen.schedule).peak + error
    assert len(asked) == questions  # One for each plan on the way, and these are 100 bytes apart.


def test_the_floor_is_the_compilers_too():
    problem = chain(20)

    def timeline(schedule):
        return [2 * simulate(problem, schedule).peak, 0]

    with pytest.raises(BudgetError) as caught:
        plan(problem, plan(problem, "min").peak, timeline=timeline)
    assert plan(problem, caught.value.floor, timeline=timeline).peak == caught.value.floor


def test_close_plans_are_not_all_asked_about():
    problem, asked = chain(300), []

    def timeline(schedule):
        asked.append(schedule)
        return [int(1.05 * simulate(problem, schedule).peak), 0]

    assert sum(19000 <= point.peak <= 20000 for point in frontier(problem)) >= 10
    assert 0.97 * 20000 <= plan(problem, 20000, timeline=timeline).peak <= 20000
    assert len(asked) <= 4


@pytest.mark.parametrize("free", [5, 6, 7])
def test_no_product_is_repeated_where_a_plan_without_that_fits(free):
    sketch = Sketch()
    value = sketch.given("x")
    for i in range(200):
        flops = 0 if i % 2 and i < 2 * free else 10**9
        value = sketch.op(f"f{i}", [value], 100, flops=flops, scalar_ops=10**10)
    gradient = sketch.turn(sketch.op("loss", [value], 0))
    for i in reversed(range(200)):
        gradient = sketch.op(f"b{i}", [gradient, f"f{i}", "loss"], 100, flops=10**9)
    problem, policy = sketch.done(gradient), Peak(cost="flops")

    def timeline(schedule):
        return [simulate(problem, schedule).peak, 0]

    budget = plan(problem, policy=policy).peak - 100 * free
    assert plan(problem, budget, policy=policy, timeline=timeline).recomputed_flops == 0


def erratic(problem, seed):
    """Up to 8% off either way, with no likeness between neighbours."""

    def timeline(schedule):
        error = random.Random(hash((seed, schedule.ops))).uniform(0.92, 1.08)
        return [int(error * simulate(problem, schedule).peak), 0]

    return timeline


def costs(problem, seed, variants=()):
    """For rising budgets, from the first that is not refused."""
    points, searches, found = frontier(problem), {}, []
    low, high = points[-1].peak // 2, int(1.1 * points[0].peak)
    asking = {"timeline": erratic(problem, seed), "searches": searches}
    for budget in range(low, high, max((high - low) // 60, 1)):
        with suppress(*[BudgetError] * (not found)):
            chosen = plan(problem, budget, variants=variants, **asking)
            assert chosen.peak <= budget
            found.append(chosen.cost)
    return found


@pytest.mark.parametrize("seed", range(4))
def test_more_memory_never_costs_more_however_the_compiler_errs(seed):
    found = costs(generated(seed, 25), seed)
    assert found == sorted(found, reverse=True)
    assert len(set(found)) > 2


def test_nor_where_a_variant_is_read_only_for_small_budgets():
    smaller = chain(100, size=97)
    found = costs(chain(100), 0, [Variant(smaller, erratic(smaller, 1))])
    assert found == sorted(found, reverse=True)


@pytest.mark.parametrize(
    ("layers", "budget", "is_read"), [(100, 5000, False), (100, 1000, True), (20, 1500, True)]
)
def test_variants_are_read_only_where_tiles_could_gain(layers, budget, is_read):
    variants = iter([Variant(chain(layers, size=99))])
    chosen = plan(chain(layers), budget, variants=variants)
    assert chosen.recomputed_flops > 0
    assert (next(variants, None) is None) == chosen.wants_variants == is_read
