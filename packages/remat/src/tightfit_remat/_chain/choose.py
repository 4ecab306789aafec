"""Chooses an option for each link of a chain, and which inputs to rebuild, in milliseconds.

It starts from the leanest choice: from the first link on, the option that holds least among those
that fit. If that is too much, inputs are dropped in runs that are as long as fits, from the start
of the chain and no further than is needed. Each run is rebuilt once, from the input before it.

What room is left then goes to cheaper options, in the order of the time that they save for each
byte. Equal links get it from the last one back, since the last frees its memory first.

The result always fits, but it is not always the cheapest that does.
"""

from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from tightfit_remat._chain.links import Chain, ChainLink, ChainPlan, LinkOption

_NEAR = 1.002
"""The floor is found to within this factor."""
_ALIKE = 1.01
"""Equal links change their option together if it takes at most this many times the best's bytes."""


class _Before(NamedTuple):
    """What the links so far leave to the next one."""

    held: int = 0
    parking: int = 0
    """What the last of them is still sending to the host, or is already fetching."""
    dropped: int = 0
    """The inputs in the run of dropped ones that ends with the last link's."""
    rebuilding: int = 0
    """The highest peak of the forwards that would rebuild the next link's input."""
    copies: int = 0


def choose_chain(chain: Chain, limit: int) -> ChainPlan | None:
    """Returns a plan whose peak is within the limit, or None if it finds none."""
    links = chain.links
    if (leanest := _leanest(chain, limit, 0, by_peak=True) or _leanest(chain, limit, 0)) is None:
        stops = range(len(links) + 1)
        if not any(link.follows for link in links) or not _leanest(chain, limit, len(links)):
            return None
        stop = bisect_left(stops, True, key=lambda n: bool(_leanest(chain, limit, n)))
        leanest = _leanest(chain, limit, min(stop, len(links)))
        assert leanest is not None
    chosen, rebuilt = leanest
    chosen = _faster(chain, limit, chosen, rebuilt)
    plan = ChainPlan(tuple(chosen), tuple(rebuilt), max(_peaks(links, chosen, rebuilt), default=0))
    return plan if plan.recomputed <= chain.most_recomputed else None


def fastest_chain(chain: Chain) -> ChainPlan:
    """Returns the plan that runs each link's cheapest option, whatever memory that takes."""
    chosen = [min(link.options, key=lambda o: (o.parked, o.cost, o.held)) for link in chain.links]
    rebuilt = [link.is_dropped for link in chain.links]
    peak = max(_peaks(chain.links, chosen, rebuilt), default=0)
    return ChainPlan(tuple(chosen), tuple(rebuilt), peak)


def lowest_chain(chain: Chain) -> tuple[int, ChainPlan]:
    """Returns the lowest limit for which a plan is found, and that plan."""
    plan = fastest_chain(chain)
    low, high = 0, plan.peak
    while high > max(_NEAR * low, low + 1):
        if found := choose_chain(chain, middle := (low + high) // 2):
            high, plan = middle, found
        else:
            low = middle
    if exact := choose_chain(chain, plan.peak):
        high, plan = plan.peak, exact
    return high, plan


def _leanest(
    chain: Chain, limit: int, stop: int, by_peak: bool = False
) -> tuple[list[LinkOption], list[bool]] | None:
    """Returns the choice that holds least. Only links before `stop` may drop their input.

    `by_peak` counts each option's peak too, and so leaves more for `_faster` to give out.
    """
    before, host, chosen, rebuilt = _Before(), chain.host, list[LinkOption](), list[bool]()
    for index, link in enumerate(chain.links):
        options = sorted(
            (x for x in link.options if x.parked <= host), key=partial(_size, link, by_peak)
        )
        ways = [(option, False) for option in options]
        if link.is_dropped:
            ways = [(option, True) for option in options]
        elif 0 < index < stop and link.follows and _can_rerun(chosen[-1]):
            ways[:0] = [(option, True) for option in options if not option.parked]
        for option, is_rebuilt in ways:
            peak, after = _run(before, link, option, is_rebuilt)
            if peak <= limit:
                break
        else:
            return None
        before, host = after, host - option.parked
        chosen.append(option)
        rebuilt.append(is_rebuilt)
    return chosen, rebuilt


def _size(link: ChainLink, by_peak: bool, option: LinkOption) -> tuple[int, int, int, float]:
    held, peak = option.held + link.input * (not option.parks_input), max(option[1:3])
    return held + peak * by_peak, option.parked, peak, option.cost


def _faster(
    chain: Chain, limit: int, chosen: list[LinkOption], rebuilt: list[bool]
) -> list[LinkOption]:
    """Returns the choice once no link can take a cheaper option."""
    links, refused = chain.links, set[tuple[int, LinkOption]]()

    def changed(places: Sequence[int], option: LinkOption) -> list[LinkOption]:
        new = dict.fromkeys(places, option)
        return [new.get(i, old) for i, old in enumerate(chosen)]

    def is_over(choice: list[LinkOption]) -> bool:
        parked = sum(option.parked for option in choice)
        return parked > chain.host or max(_peaks(links, choice, rebuilt)) > limit

    while moves := [m for m in _moves(links, limit, chosen, rebuilt) if m[2:] not in refused]:
        _, size, place, option = max(moves, key=lambda move: (move[0], move[2]))
        alike = [i for _, n, i, o in moves if o == option and n <= _ALIKE * size]
        places = sorted({place, *(i for i in alike if chosen[i] == chosen[place])}, reverse=True)
        counts = range(1, len(places) + 1)
        fitting = bisect_left(counts, True, key=lambda n: is_over(changed(places[:n], option)))
        chosen = changed(places[:fitting], option)
        refused.update((i, option) for i in places[fitting : fitting + 1])
    return chosen


def _moves(
    links: Sequence[ChainLink], limit: int, chosen: list[LinkOption], rebuilt: list[bool]
) -> list[tuple[float, int, int, LinkOption]]:
    """Returns each change of one option that seems to fit.

    With it come the cost that it saves for each byte, and the bytes that it takes from other
    links.
    """
    befores, peaks = [_Before()], []
    for link, option, is_rebuilt in zip(links, chosen, rebuilt, strict=True):
        peak, after = _run(befores[-1], link, option, is_rebuilt)
        befores.append(after)
        peaks.append(peak)
    highest = [*reversed([*accumulate(reversed(peaks), max)]), 0]
    moves = []
    for i, (link, old) in enumerate(zip(links, chosen, strict=True)):
        is_rerun = i + 1 < len(links) and rebuilt[i + 1]
        for option in link.options:
            if option.cost >= old.cost or (rebuilt[i] and option.parked):
                continue
            if is_rerun and not _can_rerun(option):
                continue
            peak, after = _run(befores[i], link, option, rebuilt[i])
            later = highest[i + 1] + after.held - befores[i + 1].held if i + 1 < len(links) else 0
            if (peak := max(peak, later)) <= limit:
                size = max(peak - highest[i], after.held - befores[i + 1].held, 1)
                moves.append(((old.cost - option.cost) / size, size, i, option))
    return moves


def _can_rerun(option: LinkOption) -> bool:
    return option.rerun is not None and not option.parked


def _peaks(links: Sequence[ChainLink], chosen: list[LinkOption], rebuilt: list[bool]) -> list[int]:
    before, peaks = _Before(), []
    for link, option, is_rebuilt in zip(links, chosen, rebuilt, strict=True):
        peak, before = _run(before, link, option, is_rebuilt)
        peaks.append(peak)
    return peaks


def _run(
    before: _Before, link: ChainLink, option: LinkOption, is_rebuilt: bool
) -> tuple[int, _Before]:
    """Returns the step's highest peak at this link, and what the link leaves to the next."""
    held, parking, dropped, rebuilding, copies = before
    own = link.input + option.backward
    if is_rebuilt:
        held += copies
        own = dropped + max(own, option.held + link.outputs + rebuilding)
    else:
        dropped = rebuilding = 0
    peak = max(own + link.beside_backward, dropped + link.before)
    if not link.has_run:
        peak = max(peak, link.input + link.beside_forward + option.forward)
    after = _Before(
        held + option.held + (0 if is_rebuilt or option.parks_input else link.input),
        option.parked,
        dropped + link.input * is_rebuilt,
        max(rebuilding, option.forward),
        option.rerun.copies if option.rerun else 0,
    )
    return held + parking + peak, after
