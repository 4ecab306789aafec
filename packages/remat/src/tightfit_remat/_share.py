"""Divides one budget among the graphs of a step.

Forwards run in order and backwards in reverse. While a graph runs, the earlier ones hold what they
saved and the later ones have left their gradients. The last call usually binds, and its condition
is a multiple-choice knapsack: one plan per graph. Any other call that then goes over loses its
largest plans, and the knapsack is solved again.

The result always fits. It is the cheapest only where the last call is the one that binds.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from tightfit_knapsack import solve_groups
from tightfit_remat._errors import BudgetError, amount

_ROUNDS = 24
"""Each round drops options or tightens the knapsack. After these, every graph takes its floor."""


@dataclass(frozen=True, slots=True)
class Option:
    """One plan of one graph, in bytes and in its cost model's unit."""

    peak: int
    held: int
    """What stays from its forward until its backward: saved values and outputs."""
    cost: float


@dataclass(frozen=True, slots=True)
class Call:
    graph: int
    left: int = 0
    """What stays after its backward: the gradients of parameters."""


@dataclass(frozen=True)
class Shares:
    chosen: tuple[int, ...]
    """For each graph, the index of its option."""
    room: tuple[int, ...]
    """For each graph, the highest peak that it may have if no graph holds more than chosen."""
    peak: int


def share(options: Sequence[Sequence[Option]], calls: Sequence[Call], budget: int) -> Shares:
    """`options[g]` are graph g's plans, and every graph is called. Raises `BudgetError`."""
    if not calls or {call.graph for call in calls} != set(range(len(options))) or not all(options):
        raise ValueError(
            f"The calls name the graphs {sorted({call.graph for call in calls})}, but there are "
            f"{len(options)} lists of options. Give each graph at least one option and one call."
        )
    smallest = [
        min(range(len(plans)), key=lambda i: plans[i].peak + plans[i].held) for plans in options
    ]
    allowed = [list(range(len(plans))) for plans in options]
    counts, last = Counter(call.graph for call in calls), calls[-1].graph
    capacity = budget

    def weight(graph: int, option: Option) -> int:
        return counts[graph] * option.held + (option.peak - option.held) * (graph == last)

    for _ in range(_ROUNDS):
        plans = [[options[graph][i] for i in indices] for graph, indices in enumerate(allowed)]
        weights = [[weight(graph, option) for option in each] for graph, each in enumerate(plans)]
        if sum(map(min, weights)) > capacity:
            break
        values = [[-counts[graph] * o.cost for o in each] for graph, each in enumerate(plans)]
        solution = solve_groups(weights, values, capacity)
        chosen = [allowed[graph][index] for graph, index in enumerate(solution.chosen)]
        shares = _shares(options, calls, chosen, budget)
        if shares.peak <= budget:
            return shares
        for graph, room in enumerate(shares.room):
            if options[graph][chosen[graph]].peak > room:
                fitting = [i for i in allowed[graph] if options[graph][i].peak <= room]
                allowed[graph] = fitting or [smallest[graph]]
                if not fitting:
                    capacity = int(solution.weight) - (shares.peak - budget)

    shares = _shares(options, calls, smallest, budget)
    if shares.peak > budget:
        raise BudgetError(
            f"{amount(budget)} is below the lowest peak found for this step of {len(calls)} parts, "
            f"{amount(shares.peak)} ({shares.peak} bytes).\n"
            'Raise the budget, use budget="min", or lower the batch size.',
            shares.peak,
        )
    return shares


def _shares(
    options: Sequence[Sequence[Option]], calls: Sequence[Call], chosen: Sequence[int], budget: int
) -> Shares:
    around = [0] * len(options)
    held, left = 0, sum(call.left for call in calls)
    for call in calls:
        left -= call.left
        around[call.graph] = max(around[call.graph], held + left)
        held += options[call.graph][chosen[call.graph]].held
    peak = max(others + options[graph][chosen[graph]].peak for graph, others in enumerate(around))
    return Shares(tuple(chosen), tuple(budget - others for others in around), peak)
