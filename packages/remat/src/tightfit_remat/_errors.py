"""What planning can refuse, and how it says so."""

from collections import Counter

from tightfit_remat._simulate import Held, Simulation

_VERDICT = "\nWithin this budget the step would run out of memory."
_LISTED = 3
"""Groups of live values that a refusal names: what fits on one line."""
_REAL_SHARE = 0.1
"""Dropping outputs is advised only where they hold this share of the floor."""


class ScheduleError(ValueError):
    """No valid schedule exists, or a given one is not valid."""


class BudgetError(RuntimeError):
    """The step does not fit. `floor` is the least budget, in bytes, that is known to."""

    def __init__(self, message: str, floor: int) -> None:
        # Batch-size finders, such as accelerate's, look for these words in the only argument.
        super().__init__(message.replace(_VERDICT, "") + _VERDICT)
        self.floor = floor

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (str(self), self.floor)


def below_floor(budget: int, floor: int, simulation: Simulation) -> BudgetError:
    groups: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    for held in simulation.live:
        label = "new gradients" if held.what == "gradient" else _label(held)
        groups[label] += held.bytes
        counts[label] += 1
    ranked = groups.most_common()
    parts = [f"{amount(size)} {label}" for label, size in ranked[:_LISTED]]
    if rest := ranked[_LISTED:]:
        others = sum(counts[label] for label, _ in rest)
        parts.append(f"{amount(sum(size for _, size in rest))} in {others} others")
    returned, advice = simulation.returned_bytes, ""
    if returned > _REAL_SHARE * floor:
        advice = (
            f"\nOutputs other than the loss, such as logits, and their incoming gradients take "
            f'{amount(returned)}. If the loss is among the outputs, pass outputs=["loss"].'
        )
    return BudgetError(
        f"{amount(budget)} is below the lowest peak found for this step, {amount(floor)} "
        f"({floor} bytes).\nLive at that peak: {', '.join(parts)}.\n"
        f'Raise the budget to {_enough(floor)}, use budget="min", or lower the batch size.'
        + advice,
        floor,
    )


def amount(size: int) -> str:
    unit, scale = _unit(size)
    return f"{round(size / scale, 1):g} {unit}"


def _enough(size: int) -> str:
    unit, scale = _unit(size)
    return f"{-(-size * 10 // scale) / 10:g}{unit}"


def _unit(size: int) -> tuple[str, int]:
    units = ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)
    return next((unit for unit in units if size >= unit[1]), ("B", 1))


def _label(held: Held) -> str:
    place = f" in {held.module}" if held.module else ""
    return f"{held.what}{place}" + (f" ({held.source})" if held.source else "")
