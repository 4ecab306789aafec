"""Chooses the remedies of a refusal from the figures of the job, so that each one can help."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple, Self

from tightfit_remat import BudgetError, format_size

_SMALLER_BATCH = BudgetError.remedies[0]
_FEWER = "train fewer parameters, as with LoRA"
_IN_BACKWARD = "use tightfit.step_in_backward(optimizer), which keeps no gradients"
OFFLOAD = 'pass offload="auto", which keeps on the host what does not fit'
_NO_ACCUMULATION = "do not accumulate gradients"
_NO_LOGITS = (
    "have the model compute the loss or the metric, and read no logits (in Trainer, "
    "prediction_loss_only=True)"
)


class Batch(NamedTuple):
    """The largest tensor among a call's arguments."""

    rows: int | None = None
    length: int | None = None
    """Its second dimension, if that counts tokens."""

    def grown(self, larger: Mapping[int, int]) -> "Batch":
        return Batch(*(side and larger.get(side, side) for side in self))


class Fitting(NamedTuple):
    """The changes with which planning has found a refused step to fit, each on its own."""

    rows: int = 0
    """A smaller batch size, or 0 if none was found."""
    length: int = 0
    is_complete: bool = True
    """False if only the blocks were planned, and the rest of the step is a guess."""
    may_accumulate: bool = False
    """True if that many rows also fit beside the gradients of earlier micro-batches."""
    without_accumulation: bool = False
    in_backward: bool = False
    offloaded: bool = False
    has_offload: bool = False
    """True if offload is on already, so that it needs more room on the host."""


class _Estimate(str):
    """A remedy that scales one `side` of the batch by what is missing, to `size` if that is set."""

    side: str = "rows"
    size: int = 0

    def of(self, side: str, size: int) -> Self:
        self.side, self.size = side, size
        return self


class Spare(NamedTuple):
    """What a limit leaves for the step's own tensors, in bytes. It may be negative."""

    now: int
    gradients: int = 0
    """The gradients that the step makes, whatever its batch."""
    accumulated: int = 0
    """The gradients of earlier micro-batches, which have been taken off `now`."""
    state: int = 0
    """The optimizer's state, which has been taken off too."""


def for_training(error: BudgetError, batch: Batch, spare: Spare) -> tuple[str, ...]:
    """Returns the remedies for a step whose floor is above what is `spare`."""
    others = [each for each in error.remedies if each != _SMALLER_BATCH]
    missing, live = error.floor - spare.now, dict(error.live).get("new gradients", 0)
    found = _smaller(batch, error.floor - live, spare.now - spare.gradients, accumulates=True)
    if _SMALLER_BATCH not in error.remedies:  # A size that fits has been found by planning.
        found = []
    if spare.now <= spare.gradients:  # No batch is small enough.
        others = []
    if spare.accumulated >= missing:
        found.append(f"{_NO_ACCUMULATION}, which holds {format_size(spare.accumulated)}")
    if (saved := max(live, spare.gradients * (not error.live)) + spare.accumulated) >= missing:
        found.append(_IN_BACKWARD)
    if spare.state >= missing:
        found.append(f"use an optimizer whose state is {format_size(missing, round_up=True)} less")
    if saved + spare.state >= missing or (not found and spare.gradients):
        found.append(_FEWER)
    if spare.now + spare.accumulated + spare.state <= 0:
        found = ["store the weights in fewer bits, as with QLoRA", "shard the model"]
    return tuple(dict.fromkeys([*others, *found]))


def for_evaluation(error: BudgetError, batch: Batch, spare: int) -> tuple[str, ...]:
    """Returns the remedies for a call without gradients."""
    found = [each for each in error.remedies if "outputs=" not in each]
    if _SMALLER_BATCH in found:
        found.remove(_SMALLER_BATCH)
        found += _smaller(batch, error.floor, spare, accumulates=False)
    if any("logits" in each for each in error.causes):
        found.insert(0, _NO_LOGITS)
    return tuple(found)


def with_planned(error: BudgetError, found: Fitting) -> BudgetError:
    """Returns the refusal with the remedies that were planned, in the place of estimated ones."""
    estimates = {each.side: each.size for each in error.remedies if isinstance(each, _Estimate)}
    fits, planned = "which fits" if found.is_complete else "at which the blocks fit", list[str]()

    def size(side: str, size: int) -> int:  # An estimate may know of the rest of the step.
        return size if found.is_complete else min(size, estimates.get(side) or size)

    others = [each for each in error.remedies if not each.startswith(_NO_ACCUMULATION)]
    if not any(each.endswith("which fits") for each in others) and (found.rows or found.length):
        others = [each for each in others if not isinstance(each, _Estimate)]
        if found.rows:
            then = " and accumulate" * found.may_accumulate
            planned.append(f"{_SMALLER_BATCH} to {size('rows', found.rows)}{then}, {fits}")
        if found.length:
            planned.append(f"shorten the rows to {size('length', found.length)} tokens, {fits}")
    if found.offloaded and OFFLOAD not in others:
        way = "raise remat.host_budget" if found.has_offload else "set remat.offload to auto"
        planned.append(f"{way}, to keep saved activations on the host")
    planned += [_NO_ACCUMULATION] * found.without_accumulation + [_IN_BACKWARD] * found.in_backward
    first = [each for each in others if each in (_NO_LOGITS, OFFLOAD)]
    return replace(error, remedies=tuple(dict.fromkeys([*first, *planned, *others])))


def _smaller(batch: Batch, needed: int, spare: int, accumulates: bool) -> list[str]:
    """Returns how to shrink a batch whose activations take `needed` bytes to `spare`."""
    if spare <= 0:
        return []
    if batch.rows is None:
        return [_SMALLER_BATCH]
    share, found = min(spare / max(needed, 1), 1), list[str]()
    if rows := min(int(share * batch.rows), batch.rows - 1):
        text = f"{_SMALLER_BATCH} to about {rows}" + " and accumulate" * accumulates
        found.append(_Estimate(text).of("rows", rows))
    elif batch.rows > 1:
        found.append(_Estimate(f"{_SMALLER_BATCH} and the size of each sample"))
    if batch.length and (length := min(int(share * batch.length), batch.length - 1)):
        found.append(_Estimate(f"shorten the rows to about {length} tokens").of("length", length))
    return found or [_Estimate("make the input smaller")]
