"""Checks a trainer's largest evaluation batch during its first step, without compiling for it.

It is refused if the tensors that no plan can avoid do not fit. If only an estimate of its lowest
plan does not, the user is warned, since the plan that is found for it may be lower.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from tightfit._backend.backend import Backend
from tightfit_adapters import Evaluation
from tightfit_chain import forward_peak, largest_below
from tightfit_remat import BudgetError, format_size

_SHORT_OF = 0.9
"""A remedy is named only if it fits in this share of the room."""
_USUAL, _GENEROUS = 5, 8
"""Where there is no chain to ask: how many times its input a transformer's block needs in tiles,
and how many a remedy leaves it."""
_FUSED, _UNFUSED = 2, 6
"""The bytes for each logit that a loss takes beside the logits, with Inductor and without."""


def check_evaluation(owner: Backend, evaluation: Evaluation) -> None:
    """Raises or warns if the evaluation will not fit in the total. A training step has just run."""
    if (room := owner.tracker.room_to_evaluate) is None:
        return
    least = _least(evaluation)
    if (needed := max(least, _estimate(owner, evaluation, room, _USUAL))) <= room:
        return

    def fits(other: Evaluation) -> bool:
        most = int(_SHORT_OF * room)
        return _least(other) <= most and _estimate(owner, other, most, _GENEROUS) <= most

    causes = tuple(_causes(evaluation))
    error = BudgetError(needed, room, causes=causes, remedies=tuple(_remedies(evaluation, fits)))
    owner.tracker.refuse_evaluation(error, evaluation.is_certain and least > room)


def _least(evaluation: Evaluation) -> int:
    """Returns what any plan holds: a block's input and output, or the head's."""
    hidden, logits = (evaluation.tokens * n for n in (evaluation.hidden, evaluation.logits))
    return max(2 * hidden, logits, evaluation.kept_bytes)


def _estimate(owner: Backend, evaluation: Evaluation, room: int, guess: int) -> int:
    """Returns about what the lowest plan needs.

    If the model has not run as a chain, a block is taken to need `guess` times its input.
    """
    job, tracker, tokens = owner.chain.job, owner.tracker, evaluation.tokens
    logits = tokens * evaluation.logits
    earlier = max(evaluation.kept_bytes - logits, 0) // (1 + evaluation.concatenates)
    planned = None
    if job.latest and any(graph.key is job for graph in tracker.figures().calls):
        step = job.latest.decision.situation
        sides = step.history.paths[0].sides
        planned = forward_peak(step, sides, tracker.batch, evaluation.batch, room - earlier)
    peaks = [planned or guess * tokens * evaluation.hidden]
    if logits:  # The head then has no tiles.
        each = _FUSED if owner.spec.compile.compiler == "inductor" else _UNFUSED
        whole = evaluation.logits + each * evaluation.words
        peaks.append(tokens * (whole + 2 * evaluation.hidden))
    return earlier + max(peaks)


def _causes(evaluation: Evaluation) -> Iterator[str]:
    rows, length = evaluation.largest
    yield (
        f"That is for the trainer's largest evaluation batch, of {rows} by {length} tokens. "
        "Training fits."
    )
    if logits := evaluation.tokens * evaluation.logits:
        yield f"compute_metrics needs its logits, which take {format_size(logits)}."
    if evaluation.kept_bytes > logits:
        kept = format_size(evaluation.kept_bytes)
        yield f"Trainer keeps the logits of earlier batches on the device, and so needs {kept}."


def _remedies(evaluation: Evaluation, fits: Callable[[Evaluation], bool]) -> Iterator[str]:
    """Yields each change that fits on its own, or else together with a smaller batch."""

    def shortened(most: int) -> Evaluation:
        lengths = [[min(n, most) for n in each] for each in evaluation.lengths]
        return replace(evaluation, lengths=lengths)

    ways = {"": evaluation}
    if evaluation.kept_bytes:
        way = "give Trainer a preprocess_logits_for_metrics that reduces the logits, as argmax does"
        ways[way] = replace(evaluation, kept=0)
    if evaluation.logits:
        ways["set prediction_loss_only=True"] = replace(evaluation, logits=0)
    for way, changed in ways.items():
        if way and fits(changed):
            yield way
        elif size := _largest_size(changed, fits):
            yield f"{way}{', and ' * bool(way)}set per_device_eval_batch_size to {size}"
    if length := largest_below(max(map(max, evaluation.lengths)), lambda n: fits(shortened(n))):
        yield f"shorten the evaluation's rows to {length} tokens"


def _largest_size(evaluation: Evaluation, fits: Callable[[Evaluation], bool]) -> int:
    return largest_below(evaluation.size, lambda size: fits(replace(evaluation, size=size)))
