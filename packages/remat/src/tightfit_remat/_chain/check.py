"""Proves that a chain's plan can run, and stays within its limit.

It shares no code with the function that chooses the plan. It plays the forwards and then the
backwards, and keeps a table of what is on the device.
"""

from tightfit_remat._chain.links import Chain, ChainPlan
from tightfit_remat._errors import ScheduleError


def check_chain(chain: Chain, plan: ChainPlan, limit: int) -> list[tuple[int, int]]:
    """Returns the peak of each link's forward and backward. Raises `ScheduleError` if invalid."""
    _check_choices(chain, plan)
    links, options, count = chain.links, plan.options, len(chain.links)
    live: dict[tuple[str, int], int] = {}
    forwards, backwards = [], []

    def total(*more: int) -> int:
        return sum(live.values()) + sum(more)

    for i, (link, option) in enumerate(zip(links, options, strict=True)):
        if plan.rebuilt[i] and (rerun := options[i - 1].rerun):
            live["copies", i] = rerun.copies
        forwards.append(total(link.input, link.beside_forward, option.forward))
        live.pop(("moving", i - 1), None)
        live["saved", i], live["moving", i] = option.held, option.parked
        if not (plan.rebuilt[i] or option.parks_input):
            live["input", i] = link.input
    for i in reversed(range(count)):
        link, option, peaks = links[i], options[i], []
        live.pop(("moving", i), None)
        live["moving", i - 1] = options[i - 1].parked if i else 0
        first = i
        while plan.rebuilt[first] and ("input", first) not in live:
            first -= 1
        for source in range(first, i):
            peaks.append(total(link.beside_backward, link.outputs, options[source].forward))
            live["input", source + 1] = links[source + 1].input
        del live["saved", i]
        live["input", i] = link.input
        peaks.append(total(link.beside_backward, option.backward))
        del live["input", i]
        backwards.append(max(*peaks, total(link.before)))
        live.pop(("copies", i), None)
    backwards.reverse()
    to_come = (peak for peak, link in zip(forwards, links, strict=True) if not link.has_run)
    if (peak := max([0, *to_come, *backwards])) > min(plan.peak, limit):
        raise ScheduleError(
            f"The chain peaks at {peak} bytes. Its plan says {plan.peak}, and the limit is {limit}."
        )
    return list(zip(forwards, backwards, strict=True))


def _check_choices(chain: Chain, plan: ChainPlan) -> None:
    links, options = chain.links, plan.options
    if not len(links) == len(options) == len(plan.rebuilt):
        raise ScheduleError(f"The chain has {len(links)} links, and its plan {len(options)}.")
    for i, (link, option) in enumerate(zip(links, options, strict=True)):
        if option not in link.options:
            raise ScheduleError(f"Link {i} does not have the option {option}.")
        if link.is_dropped and not plan.rebuilt[i]:
            raise ScheduleError(f"The input of link {i} is gone, and the plan does not rebuild it.")
        if plan.rebuilt[i] and not (i and link.follows and options[i - 1].rerun):
            raise ScheduleError(f"The input of link {i} is dropped, and nothing can rebuild it.")
        if plan.rebuilt[i] and (option.parked or options[i - 1].parked):
            raise ScheduleError(f"The input of link {i} is rebuilt beside values that are parked.")
    if (parked := sum(option.parked for option in options)) > chain.host:
        raise ScheduleError(f"The chain parks {parked} bytes, and the host has {chain.host}.")
