"""Proves that a step of several graphs stays within its limit.

It shares no code with the function that divides the limit. It replays the step's forwards and
backwards, and assumes that each call uses all the memory that its aim allows.
"""

from tightfit_remat._errors import ScheduleError
from tightfit_remat._step import Aim, Call, Fixed, Option, StepPlan, StepTrace


def check_step(trace: StepTrace, plan: StepPlan, limit: int) -> None:
    """Raises `ScheduleError` unless the step fits whenever each graph meets its aim."""
    calls = [item for item in trace.items if isinstance(item, Call)]
    if not len(calls) == len(plan.aims) == len(plan.options):
        raise ScheduleError(f"The step has {len(calls)} calls, and its plan {len(plan.aims)} aims.")
    allowed, tied = [], dict[object, Aim]()
    for number, (call, option, aim) in enumerate(zip(calls, plan.options, plan.aims, strict=True)):
        if not isinstance(aim.budget, int) or aim.most_held is None:
            raise ScheduleError(f"Call {number} has the aim {aim}, which sets no bound in bytes.")
        if option not in call.options or option.peak > aim.budget or option.held > aim.most_held:
            raise ScheduleError(f"Call {number} has no plan {option} that meets the aim {aim}.")
        if call.is_tied and tied.setdefault(call.graph, aim) != aim:
            raise ScheduleError(f"Call {number} must run the plan of its graph's other tied calls.")
        allowed.append(Option(aim.budget, aim.most_held, option.cost))
    if (most := _replay(trace, allowed)) > limit:
        raise ScheduleError(f"The step may hold {most} bytes, over the limit of {limit}.")
    if (peak := _replay(trace, list(plan.options))) != plan.peak:
        raise ScheduleError(f"The step peaks at {peak} bytes, and its plan says {plan.peak}.")


def _replay(trace: StepTrace, options: list[Option]) -> int:
    """Returns the step's peak if its calls run these options."""
    remaining, saved, live, peak = iter(options), [], 0, 0
    for item in trace.items:
        if isinstance(item, Fixed):
            running, held = item.held + item.scratch, item.held
        else:
            option = next(remaining)
            running, held = option.peak, option.held
        peak = max(peak, live + running)
        live += held
        saved.append((running, held, item.gradients))
    for running, held, gradients in reversed(saved):
        live -= held
        peak = max(peak, live + running)
        live += gradients
    return peak
