"""The errors of a chain that does not fit, and the check of a largest batch that is yet to come."""

from collections.abc import Mapping
from dataclasses import replace

from tightfit_chain._plan.describe import Situation
from tightfit_chain._plan.planner import Decision
from tightfit_chain._run.foreseeing import Refused, grown
from tightfit_chain._run.job import Job, Unfit
from tightfit_remat import BudgetError, format_size


def too_large(sure: Decision, floor: int, most: int) -> BudgetError:
    """Returns the refusal of a step whose links so far do not fit on their lowest plans."""
    visits, plan, links = sure.situation.visits, sure.plan, sure.chain.links
    worst = max(range(len(visits)), key=lambda i: max(sure.peaks[i]))
    link, option = links[worst], plan.options[worst]
    earlier = (i for i in range(worst) if not (plan.rebuilt[i] or plan.options[i].parks_input))
    inputs = sum(links[i].input for i in earlier) + link.input * (not plan.rebuilt[worst])
    outside = link.beside_backward if visits[worst].subject else link.before
    live = {
        f"in {visits[worst].place[0]}": max(option.forward, option.backward),
        "kept by earlier blocks": inputs + sum(each.held for each in plan.options[:worst]),
        "of gradients and of tensors outside the blocks": outside,
    }
    reasons = dict.fromkeys(visit.subject.why for visit in visits if visit.subject)
    causes = [f"A block runs uncompiled, and so has no tiles: {why}." for why in reasons if why]
    if unreduced := sum(group.sizes.unreduced for group in sure.situation.engine.groups):
        causes.append(
            f"Without gradient sync, FSDP2 keeps {format_size(unreduced)} of whole gradients. Sync "
            "in every micro-batch, as accelerate does with sync_each_batch=True."
        )
    if visits[-1].subject:
        causes.append(f"The step stopped at {visits[-1].place[0]}. What comes later may need more.")
    parts = sorted(((what, size) for what, size in live.items() if size), key=lambda x: -x[1])
    return BudgetError(floor, most, tuple(parts), tuple(causes))


def too_much_gathered(peak: int, most: int) -> BudgetError:
    cause = "That is for FSDP2's gathers and reductions alone. The blocks will need more."
    return BudgetError(peak, most, causes=(cause,), remedies=("shard in smaller groups",))


def too_much_fetched(peak: int, weights: int, most: int) -> BudgetError:
    cause = (
        f"{format_size(weights)} of that is for offloaded weights, which must be on the device "
        "while they are used. The rest of the step will need more."
    )
    return BudgetError(peak, most, causes=(cause,))


def too_much_uncompiled(peak: int, most: int) -> BudgetError:
    cause = f"Code that runs uncompiled took the step to {format_size(peak, round_up=True)}."
    return BudgetError(peak, most, causes=(cause,))


def note_refused(job: Job, step: Situation, sides: tuple[int, ...], fixed: int, most: int) -> None:
    """Keeps a step that does not fit, so that remedies can be planned if nothing else does."""
    is_complete = bool(step.history.paths) or step.visits[len(step.ran)].place[0] in ("head", "end")
    running, batch = job.tracker.running, job.tracker.batch
    is_training = running is None or running.is_training
    job.refused = Refused(job.planner, step, sides, batch, most, fixed, is_complete, is_training)


def check_largest(
    job: Job, step: Situation, sides: tuple[int, ...], largest: Mapping[int, int], room: int
) -> None:
    """Raises unless the step would fit once its sides have grown. It compiles nothing."""
    tracker = job.tracker
    with tracker.for_largest():
        step = replace(grown(step, sides, largest), adds=tracker.room.use.adds)
        if (most := job.target.most) is None or job.planner.has_room(step, most, room):
            return
        least, sure = job.planner.floor(step, room)
        if least <= most:
            return
        sides = tuple(largest.get(side, side) for side in sides)
        refused = Refused(job.planner, step, sides, tracker.batch, most, 0, True, True)
        try:
            error = too_large(sure, least, most)
            tracker.refuse_largest(error, lambda: refused.fitting(tracker.figures()))
        except BudgetError as error:
            job.refused = refused
            raise Unfit(error) from None
