"""A refusal's text comes from its fields."""

import pickle
import re
from dataclasses import replace
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from problems import chain

from tightfit_remat import BudgetError, Plan, plan

MIB = 2**20


def test_the_text_gives_the_need_the_limit_what_is_live_and_the_remedies():
    live = ("mm in budget_head", 3 * MIB), ("a", 2048), ("b", 1024), ("c", 5), ("d", 5)
    error = BudgetError(4392777, 1530920, live, ("A cause.",), kind="total", subject="This job")
    assert str(error).splitlines() == [
        "This job needs 4.2 MiB, and the total is 1.5 MiB.",
        "Live at that peak: 3.0 MiB mm in budget_head, 2.0 KiB a, 1.0 KiB b, 10 B in others.",
        "A cause.",
        "Raise the total to 4.2MiB; or lower the batch size.",
        "Within this total it would run out of memory.",
    ]
    assert error.args == (str(error),)


def test_sizes_that_round_alike_are_told_apart():
    assert "needs 4.0 MiB, and the budget is 3 B less" in str(BudgetError(4 * MIB, 4 * MIB - 3))


@given(st.integers(1, 2**45))
def test_the_size_to_type_is_enough_and_not_much_more(floor):
    number, unit = re.search(r"budget to ([\d.]+)(\w+);", str(BudgetError(floor))).groups()
    scale = 1024 ** ["B", "KiB", "MiB", "GiB"].index(unit)
    assert floor <= int(Decimal(number) * scale) <= 1.1 * floor


def test_a_copy_or_a_pickle_has_the_fields_and_their_text():
    with pytest.raises(BudgetError) as caught:
        plan(chain(10), 1)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (vars(error), str(error)) == (vars(caught.value), str(caught.value))
    assert sum(size for _, size in error.live) == error.floor
    assert "the budget is 2 B" in str(replace(error, limit=2))


def test_a_plan_survives_json():
    chosen = plan(chain(10), "min")
    assert Plan.from_json(chosen.to_json()) == chosen
