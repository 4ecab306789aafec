"""Chooses a plan for each call of a step, so that the whole step fits in one limit.

While an item runs, the earlier ones hold what they saved, and the later ones have left their
gradients. There are two stages:

1. All equal calls of a graph take one option. The last item usually binds, and its condition is a
   multiple-choice knapsack. Any other call that then goes over loses its largest options, and the
   knapsack is solved again.
2. Where it is faster, the last calls of a graph take one option and the earlier calls another.

The result always fits, but it is not always the cheapest that does.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import partial

from tightfit_knapsack import solve_groups
from tightfit_remat import Aim, BudgetError, Call, Fixed, Option, StepPlan, StepTrace

_ROUNDS = 24
"""Each round drops options or tightens the knapsack. After these, every call takes its smallest."""
_COMPILING = 0.02
"""One more plan to compile must save this share of the time of the calls that it serves."""


def divide(trace: StepTrace, limit: int) -> StepPlan:
    """Returns an aim for each call of the trace. Raises `BudgetError` if no choice fits."""
    calls = [i for i, item in enumerate(trace.items) if isinstance(item, Call)]
    equal = defaultdict[Hashable, list[int]](list)
    for i, item in enumerate(trace.items):
        equal[(item.graph, item.options, item.is_tied) if isinstance(item, Call) else i].append(i)
    chosen = _one_option_each(trace, list(equal.values()), limit)
    for places in sorted(equal.values(), key=len, reverse=True):
        if len(places) > 1 and not _call(trace, places[0]).is_tied:
            chosen = _two_options(trace, chosen, places, limit)

    # Calls that run the same plan get the same aim, so that it is compiled once.
    rooms = defaultdict[Hashable, int](lambda: limit)
    for i, others in enumerate(_around(trace, chosen)):
        if isinstance(item := trace.items[i], Call):
            rooms[item.graph, chosen[i]] = min(rooms[item.graph, chosen[i]], limit - others)
    aims = (Aim(rooms[_call(trace, i).graph, chosen[i]], most_held=chosen[i].held) for i in calls)
    return StepPlan(tuple(chosen[i] for i in calls), tuple(aims), _peak(trace, chosen))


def first_peak(trace: StepTrace) -> int:
    """Returns the step's peak if each call runs its first option."""
    return _peak(trace, [_options(item)[0] for item in trace.items])


def _one_option_each(trace: StepTrace, groups: list[list[int]], limit: int) -> list[Option]:
    """Returns an option for each item, the same for all the items of a group."""
    allowed = [list(_options(trace.items[places[0]])) for places in groups]
    smallest = [min(options, key=lambda o: o.peak + o.held) for options in allowed]
    last, capacity = len(trace.items) - 1, limit

    def spread(options: Sequence[Option]) -> list[Option]:
        by_item = {
            i: option for places, option in zip(groups, options, strict=True) for i in places
        }
        return [by_item[i] for i in range(last + 1)]

    for _ in range(_ROUNDS if groups else 0):
        pairs = list(zip(groups, allowed, strict=True))
        weights = [
            [len(places) * o.held + (o.peak - o.held) * (places[-1] == last) for o in options]
            for places, options in pairs
        ]
        if sum(map(min, weights)) > capacity:
            break
        values = [[-len(places) * o.cost for o in options] for places, options in pairs]
        solution = solve_groups(weights, values, capacity)
        chosen = spread([options[i] for options, i in zip(allowed, solution.chosen, strict=True)])
        if (peak := _peak(trace, chosen)) <= limit:
            return chosen
        around = _around(trace, chosen)
        for group, (places, options) in enumerate(pairs):
            if chosen[places[0]].peak > (room := limit - max(around[i] for i in places)):
                fitting = [option for option in options if option.peak <= room]
                allowed[group] = fitting or [smallest[group]]
                if not fitting:
                    capacity = int(solution.weight) - (peak - limit)

    if (peak := _peak(trace, chosen := spread(smallest))) > limit:
        raise BudgetError(peak, limit, subject=f"This step of {last + 1} parts")
    return chosen


def _two_options(
    trace: StepTrace, chosen: list[Option], places: list[int], limit: int
) -> list[Option]:
    """Returns `chosen`, or a cheaper choice in which the last of these calls run a faster plan.

    The last calls free what they saved first, before gradients have piled up.
    """
    options = _call(trace, places[0]).options

    def mixed(slow: Option, fast: Option, slow_calls: int) -> list[Option]:
        changed = {i: slow if n < slow_calls else fast for n, i in enumerate(places)}
        return [changed.get(i, option) for i, option in enumerate(chosen)]

    def fits(slow: Option, fast: Option, slow_calls: int) -> bool:
        return _peak(trace, mixed(slow, fast, slow_calls)) <= limit

    def price(choice: list[Option]) -> float:
        new = {choice[i] for i in places} - {options[0]}
        return sum(choice[i].cost for i in places) * (1 + _COMPILING * len(new))

    found = [chosen]
    for slow in dict.fromkeys([options[0], chosen[places[0]]]):
        for fast in (option for option in options if option.cost < slow.cost):
            fewest = bisect_left(range(len(places)), True, key=partial(fits, slow, fast))
            if fewest < len(places):
                found.append(mixed(slow, fast, fewest))
    return min(found, key=price)


def _around(trace: StepTrace, chosen: Sequence[Option]) -> list[int]:
    """Returns, for each item, the most that the other items hold while it runs."""
    found, others = [], sum(item.gradients for item in trace.items)
    for item, option in zip(trace.items, chosen, strict=True):
        found.append(others := others - item.gradients)
        others += option.held
    return found


def _peak(trace: StepTrace, chosen: Sequence[Option]) -> int:
    pairs = zip(_around(trace, chosen), chosen, strict=True)
    return max((others + option.peak for others, option in pairs), default=0)


def _options(item: Call | Fixed) -> tuple[Option, ...]:
    if isinstance(item, Call):
        return item.options
    return (Option(item.held + item.scratch, item.held, 0.0),)


def _call(trace: StepTrace, place: int) -> Call:
    call = trace.items[place]
    assert isinstance(call, Call)
    return call
