"""A graph whose tiles no longer fit is planned with new ones before it is refused."""

import pytest
from stack import EAGER, Stack, rows

import tightfit
from tightfit._backend.backend import Backend
from tightfit._backend.recipe import Recipe
from tightfit._backend.stages import StandIns
from tightfit._spec.model import load_spec
from tightfit_partition import partition

pytestmark = pytest.mark.usefixtures("fresh")


def test_other_ranks_hear_only_of_a_refusal_that_stands_and_only_once(monkeypatch):
    told, spent, has_room = [], [], True

    def unless_spent(analysis, request):
        if not has_room or analysis.variants in spent:
            raise tightfit.BudgetError(1 if has_room else 2)
        spent.append(analysis.variants)
        return partition(analysis, request)

    monkeypatch.setattr("tightfit._backend.graph.refuse", lambda _, error: told.append(error.floor))
    spec = load_spec(EAGER, budget="1GiB")
    backend = Backend(spec, StandIns(partition=unless_spent))
    loss = Recipe(spec, None, {"dynamic": True}).compile(Stack(1), backend)
    loss(rows(100)), loss(rows(150))
    assert (len(spent), told) == (2, [])
    has_room = False
    with pytest.raises(tightfit.BudgetError, match="needs 2 B"):
        loss(rows(250))
    assert told == [2]
