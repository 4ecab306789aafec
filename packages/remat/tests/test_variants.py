import pytest
from problems import Sketch, chain

from tightfit_remat import Variant, plan


def headed(layers, head, late=0):
    """A chain with one wide value before its loss, and a spike at the end of its backward."""
    sketch = Sketch()
    value = sketch.given("x")
    for i in range(layers):
        value = sketch.op(f"f{i}", [value], 100)
    gradient = sketch.turn(sketch.op("loss", [sketch.op("wide", [value], head)], 0))
    for i in reversed(range(layers)):
        gradient = sketch.op(f"b{i}", [gradient, f"f{i}", "loss"], 100, workspace=late * (i == 0))
    return sketch.done(gradient)


def unread():
    pytest.fail("The variants were read.")
    yield


def test_a_variant_is_chosen_where_it_lowers_the_floor():
    whole, split = headed(4, 5000), headed(4, 500)
    chosen = plan(whole, "min", variants=[Variant(split)])
    assert (chosen.variant, chosen.peak) == (1, plan(split, "min").peak)


def test_no_variant_is_read_if_the_fastest_plan_fits():
    assert plan(chain(4), plan(chain(4)).peak, variants=unread()).variant == 0


def test_no_variant_is_read_for_a_small_head_that_does_not_set_the_floor():
    assert plan(headed(8, 300, late=30_000), "min", variants=unread()).variant == 0


def test_a_frontier_is_searched_once_for_all_budgets(monkeypatch):
    whole, variants, searches = headed(4, 5000), [Variant(headed(4, 500))], {}
    expected = plan(whole, 1500, variants=variants)
    plan(whole, "min", variants=variants, searches=searches)
    monkeypatch.setattr("tightfit_remat._plan.searches.search", lambda *_: next(unread()))
    assert plan(whole, 1500, variants=variants, searches=searches) == expected
    assert expected.variant == 1
