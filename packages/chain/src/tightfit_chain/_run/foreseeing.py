"""Prices a step that is not run, from one that has: at other sizes, or with other settings.

All of it is planning. Nothing is compiled.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from tightfit_chain._plan.describe import Host, Situation
from tightfit_chain._plan.planner import Planner
from tightfit_chain._plan.visits import Offer, Sizes, Subject, Visit, resized
from tightfit_step import Batch, Figures, Fitting, host_room

_SHORT_OF = 0.95
"""A size is named this far below the largest that fits, since a compiler may correct the plan."""
_NEAR = 1.04
"""The largest size is found to within this factor."""
_UPDATE = 3
"""An update in backward is taken to need this many times its weight, in temporaries."""


def grown(step: Situation, sides: Sequence[int], larger: Mapping[int, int]) -> Situation:
    """Returns a whole step as it would begin if each side in `larger` had its value there."""
    values = {side: side for side in sides} | dict(larger)
    growth = math.prod(new / old for old, new in larger.items())
    return replace(step, visits=tuple(resized(step.visits, values, growth)), ran=())


@dataclass(frozen=True)
class Refused:
    """A step that does not fit in `most` bytes. `sides` are those of its arguments."""

    planner: Planner
    step: Situation
    sides: tuple[int, ...]
    batch: Batch
    most: int
    fixed: int
    """The bytes that it takes whatever its batch."""
    is_complete: bool
    """False if the links after the blocks are only guessed, since no step has reached them."""
    is_training: bool

    def fitting(self, figures: Figures) -> Fitting:
        """Returns the changes with which the step fits, each on its own."""
        step, held, (rows, length) = replace(self.step, ran=()), figures.footprint, self.batch
        if not self.is_training:
            sizes = (self._largest(step, side, self.most) for side in (rows, length))
            return Fitting(next(sizes), next(sizes), self.is_complete)
        # A total must also hold the state of an optimizer that is not known yet. Only
        # `step_in_backward` is spared that guess, since it makes the optimizer known.
        assumed, gradients = (held.assumed_state, held.gradients) if held.total else (0, 0)
        most = self.most - assumed
        alone = most + gradients * step.adds
        accumulating = self._largest(replace(step, adds=True), rows, alone - gradients)
        weights = {key for x in step.visits for key in (*x.weights, *x.before.weights)}
        visits, room = tuple(map(_updating, step.visits)), host_room(figures.allocator is not None)
        updating = replace(step, visits=visits, adds=False, stepped=weights)
        parking = replace(step, host=Host(room, room, step.host.speed))
        return Fitting(
            accumulating or (0 if step.adds else self._largest(step, rows, most)),
            self._largest(step, length, most),
            self.is_complete,
            may_accumulate=accumulating > 0,
            without_accumulation=step.adds and self._fits(replace(step, adds=False), alone),
            in_backward=not step.stepped and self._fits(updating, alone + assumed),
            offloaded=step.host.limit < room and self._fits(parking, most),
            has_offload=step.host.limit > 0,
        )

    def _fits(self, step: Situation, most: int) -> bool:
        return most > 0 and self.planner.has_room(step, most, 0)

    def _largest(self, step: Situation, side: int | None, most: int) -> int:
        """Returns a smaller value of this side at which the step fits, or 0 if none is found."""
        if side is None or self.batch.rows == self.batch.length:  # They cannot be told apart.
            return 0

        def fits(size: int) -> bool:
            return self._fits(grown(step, self.sides, {side: size}), most - self.fixed)

        # Attention's kernels are tried at each length, and cuDNN's backward takes no single query.
        least = 2 if side == self.batch.length else 1
        return math.ceil(_SHORT_OF * largest_below(side, fits, least))


def largest_below(size: int, fits: Callable[[int], bool], least: int = 1) -> int:
    """Returns about the largest smaller size that fits, or 0. A size that is far off costs more."""
    low, high = size, size
    for shrink in itertools.count(1):
        if low <= least:
            return 0
        if fits(low := max(low >> shrink, least)):
            break
        high = low
    while high > max(_NEAR * low, low + 1):
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


def forward_peak(
    step: Situation, sides: Sequence[int], batch: Batch, other: Batch, enough: int
) -> int | None:
    """Estimates the peak of a call without gradients, from the forward of a training step.

    The step had this `batch`, and the call has the `other`. A link is taken at its lowest plan,
    which saves nothing, and tiles are looked for only until it needs no more than `enough`.
    Returns None if the step's rows cannot be told from its length.
    """
    (rows, length), (new_rows, new_length) = batch, other
    if not (rows and length and new_rows and new_length) or length in (1, rows):
        return None
    if rows > 1:
        return _forward_peak(grown(step, sides, {rows: new_rows, length: new_length}), enough)
    # A trace has no symbol for a size of 1. Rows one by one count what is fixed too often, and
    # one long row overstates what grows with the square of the length.
    apart = new_rows * _forward_peak(grown(step, sides, {length: new_length}), enough // new_rows)
    if apart <= enough:
        return apart
    return min(apart, _forward_peak(grown(step, sides, {length: new_rows * new_length}), enough))


def _forward_peak(step: Situation, enough: int) -> int:
    found = dict[object, int]()
    for visit in step.visits:
        beside = step.visits[0].other + visit.volume
        if visit.subject and (key := (visit.subject, visit.sizes)) not in found:
            found[key] = beside + _least_forward(visit.subject, visit.sizes, enough - beside)
    return max(found.values(), default=0)


def _least_forward(subject: Subject, sizes: Sizes, enough: int) -> int:
    def least(offers: list[Offer]) -> int:
        return min((each.needs.forward for each in offers), default=enough + 1)

    found = least(subject.ready(sizes, True))
    while found > enough:
        found = least(subject.ready(sizes, True) + subject.others(sizes, 0))
        if found <= enough or not subject.widen(sizes, 0, True):
            break
    return found


def _updating(visit: Visit) -> Visit:
    largest = max([*visit.weights.values(), *visit.before.weights.values()], default=0)
    return replace(visit, taking=visit.taking + _UPDATE * largest)
