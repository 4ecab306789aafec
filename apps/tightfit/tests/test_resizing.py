"""A graph whose tiles no longer fit is planned with new ones before it is refused."""

import pytest
from stack import Stack, compiled, rows

import tightfit
from tightfit._planning.planner import Planner

pytestmark = pytest.mark.usefixtures("fresh")


def test_other_ranks_hear_only_of_a_refusal_that_stands_and_only_once(monkeypatch):
    told, spent, partition = [], [], Planner.partition

    def unless_spent(planner, *args):
        if planner in spent:
            raise tightfit.BudgetError("These tiles do not fit.", 1)
        spent.append(planner)
        return partition(planner, *args)

    def never(*_):
        raise tightfit.BudgetError("No tiles fit.", 2)

    monkeypatch.setattr("tightfit._backend.graph.refuse", lambda _, error: told.append(error.floor))
    monkeypatch.setattr(Planner, "partition", unless_spent)
    loss = compiled(Stack(1), "1GiB", dynamic=True)
    loss(rows(100)), loss(rows(150))
    assert (len(spent), told) == (2, [])
    monkeypatch.setattr(Planner, "partition", never)
    with pytest.raises(tightfit.BudgetError, match="No tiles fit"):
        loss(rows(250))
    assert told == [2]
