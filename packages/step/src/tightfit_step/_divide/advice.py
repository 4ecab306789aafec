"""Chooses the remedies of a refusal from the figures of the job, so that each one can help."""

from typing import NamedTuple

from tightfit_remat import BudgetError, format_size

_SMALLER_BATCH = BudgetError.remedies[0]
_FEWER = "train fewer parameters, as with LoRA"
_IN_BACKWARD = "use tightfit.step_in_backward(optimizer), which keeps no gradients"
_NO_LOGITS = (
    "have the model compute the loss or the metric, and read no logits (in Trainer, "
    "prediction_loss_only=True)"
)


class Batch(NamedTuple):
    """The largest tensor among a call's arguments."""

    rows: int | None = None
    length: int | None = None
    """Its second dimension, if that counts tokens."""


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
        found.append(f"do not accumulate gradients, which holds {format_size(spare.accumulated)}")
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


def _smaller(batch: Batch, needed: int, spare: int, accumulates: bool) -> list[str]:
    """Returns how to shrink a batch whose activations take `needed` bytes to `spare`."""
    if spare <= 0:
        return []
    if batch.rows is None:
        return [_SMALLER_BATCH]
    share, found = min(spare / max(needed, 1), 1), []
    if rows := min(int(share * batch.rows), batch.rows - 1):
        found.append(f"{_SMALLER_BATCH} to about {rows}" + " and accumulate" * accumulates)
    elif batch.rows > 1:
        found.append(f"{_SMALLER_BATCH} and the size of each sample")
    if batch.length and (length := min(int(share * batch.length), batch.length - 1)):
        found.append(f"shorten the rows to about {length} tokens")
    return found or ["make the input smaller"]
