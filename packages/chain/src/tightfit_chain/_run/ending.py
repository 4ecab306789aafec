"""Completes a step's visits with what only its whole autograd graph shows, and its backward."""

import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from tightfit_chain import _torch
from tightfit_chain._plan.anchors import Anchors
from tightfit_chain._plan.forecast import with_history
from tightfit_chain._plan.planner import Decision
from tightfit_chain._plan.visits import History, Stretch, Visit, Weigh
from tightfit_chain._run.job import Job
from tightfit_chain._run.refusals import too_much_uncompiled
from tightfit_chain._run.sharded import Sharded
from tightfit_chain._run.walk import Walk
from tightfit_remat import BudgetError
from tightfit_step import Meter


class Measurement(NamedTuple):
    """A part of the backward that is to run under a meter."""

    meter: Meter
    when_done: Callable[[], None]


def from_an_equal_step(visits: Sequence[Visit], history: History) -> list[Visit] | None:
    """Returns the visits completed from an earlier step of the same sizes, if one was measured."""
    for path in history.paths:
        is_equal = len(path.visits) == len(visits) and all(map(_are_alike, path.visits, visits))
        # Empty anchors were to be filled by a backward that never came.
        if is_equal and all(history.backward.get(each.place, True) for each in visits):
            return list(map(with_history, visits, path.visits))
    return None


def from_the_graph(
    visits: Sequence[Visit], history: History, walk: Walk, lasting: Counter[int], weigh: Weigh
) -> tuple[list[Visit], dict[int, Measurement]]:
    """Returns the completed visits, and the stretches to measure by position.

    `lasting` has the bytes that the script holds through backward, by the link that they precede.
    """
    completed, measurements = [], {}
    for index, visit in enumerate(visits):
        stretch, link = 2 * index, min(2 * index + 1, 2 * len(visits) - 2)
        before = Stretch(weigh(walk.leaves[stretch]), walk.scratch[stretch])
        late = walk.passing[link] + sum(size for born, size in lasting.items() if born > index)
        completed.append(replace(visit, before=before, late=late, doubt=walk.doubtful[link]))
        if walk.nodes[stretch] and not history.backward[visit.place].covers(visit.volume):
            note = partial(_note, history.backward[visit.place], completed[-1], meter := Meter())
            measurements[stretch] = Measurement(meter, note)
    return completed, measurements


def measure_backward(job: Job, walk: Walk, measurements: Mapping[int, Measurement]) -> None:
    """Hooks the meters to their autograd nodes. Afterwards it warns if the step went over."""
    notes = [each.when_done for each in measurements.values()]

    def when_done(due: list[Callable[[], None]]) -> None:
        for note in due:
            note()
        if (most := job.target.most) is None or job.latest is None:
            return
        decision = job.latest.decision
        if (peak := job.planner.peak_as_known(decision)) > most:
            error = job.tracker.restated(too_much_uncompiled(peak, most))
            text = str(error).rpartition("\n")[0]
            warnings.warn(f"The last step went over its limit. {text}", stacklevel=1)

    def start(meter: Meter, _: object) -> None:
        if notes:
            _torch.after_backward(partial(when_done, notes.copy()))
            notes.clear()
        meter.start()

    for position, (meter, _) in measurements.items():
        for node in walk.nodes[position]:
            node.register_prehook(partial(start, meter))
            node.register_hook(partial(_stop, meter))


def measure_gap(job: Job, anchors: Anchors, volume: int, node: Any) -> None:
    """Measures the modules that run before backward reaches a node, as a reference model does."""
    if anchors.covers(volume) or (gap := job.tracker.open_gap()) is None:
        return

    def close(_: object) -> None:
        gap.close()
        anchors.add(volume, gap.meter.peak)

    node.register_prehook(close)
    weakref.finalize(close, gap.close)  # The backward may never come.


def watch_sync(job: Job, sharded: Sharded, decision: Decision, node: Any) -> None:
    """Refuses a backward that no longer fits, because gradient sync has been turned off since."""
    mode, most = sharded.mode, job.target.most

    def check(_: object) -> None:
        if most is not None and sharded.mode != mode:
            now = replace(
                decision.situation, engine=sharded.as_it_now_reduces(decision.situation.engine)
            )
            if (peak := job.planner.peak_as_known(replace(decision, situation=now))) > most:
                cause = (
                    "Gradient sync was changed after the forward, which was planned without that."
                )
                remedies = ("call set_requires_gradient_sync before the forward",)
                raise job.tracker.restated(BudgetError(peak, most, (), (cause,), remedies))

    node.register_prehook(check)


def _are_alike(one: Visit, other: Visit) -> bool:
    forms = [(x.place, x.subject, x.sizes, x.volume, x.other + x.input) for x in (one, other)]
    return forms[0] == forms[1] and one.weights == other.weights


def _note(anchors: Anchors, visit: Visit, meter: Meter) -> None:
    anchors.add(visit.volume, max(meter.peak - sum(visit.before.weights.values()), 0))


def _stop(meter: Meter, *_: object) -> None:
    meter.stop()
