"""The errors that planning raises, and the message for a step that does not fit."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from typing import Literal

from tightfit_remat._simulate import Held, Simulation
from tightfit_remat._units import format_size

Parts = tuple[tuple[str, int], ...]
"""Pairs of a description and its bytes."""

_LISTED = 3
"""How many groups of live tensors the message names: as many as fit on one line."""
_REAL_SHARE = 0.1
"""Dropping outputs is advised only where they hold this share of the floor."""


class ScheduleError(ValueError):
    """No valid schedule exists, or a given one is not valid."""


@dataclass(eq=False, repr=False)
class BudgetError(RuntimeError):
    """The step does not fit. Its text is made from its fields, whose sizes are in bytes."""

    floor: int
    """The least budget or total that is known to work."""
    limit: int | None = None
    """The budget or total that was too low."""
    live: Parts = ()
    """The step's own tensors at its lowest peak, largest first."""
    causes: tuple[str, ...] = ()
    """Sentences that explain why the step cannot use less."""
    remedies: tuple[str, ...] = ("lower the batch size",)
    """What may help apart from more memory."""
    kind: Literal["budget", "total"] = "budget"
    subject: str = "This step"
    """What needs the memory."""
    parts: Parts = ()
    """Under a total, all that the job holds on the device."""

    def __post_init__(self) -> None:
        # Batch-size finders look for the last line's words in an error's only argument.
        super().__init__(
            "\n".join([*self._lines(), f"Within this {self.kind} it would run out of memory."])
        )

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), astuple(self)

    def _lines(self) -> Iterable[str]:
        needed = format_size(self.floor, round_up=True)
        if self.limit is None:
            yield f"{self.subject} needs {needed}."
        else:
            given = format_size(self.limit)
            given = f"{format_size(self.floor - self.limit)} less" if given == needed else given
            yield f"{self.subject} needs {needed}, and the {self.kind} is {given}."
        if self.parts:
            yield f"That is {', '.join(f'{format_size(n)} of {what}' for what, n in self.parts)}."
        if self.live:
            listed = [f"{format_size(size)} {what}" for what, size in self.live[:_LISTED]]
            if rest := sum(size for _, size in self.live[_LISTED:]):
                listed.append(f"{format_size(rest)} in others")
            yield f"Live at that peak: {', '.join(listed)}."
        yield from self.causes
        *ways, last = [
            f"Raise the {self.kind} to {needed.replace(' ', '')}",
            *['use budget="min"'] * (self.kind == "budget"),
            *self.remedies,
        ]
        yield f"{'; '.join(ways)}; or {last}." if ways else f"{last}."


def below_floor(budget: int, floor: int, simulation: Simulation) -> BudgetError:
    """Returns the error for a budget below the floor. `simulation` is of the floor plan."""
    groups: Counter[str] = Counter()
    for held in simulation.live:
        groups["new gradients" if held.what == "gradient" else _label(held)] += held.bytes
    causes, remedies = list[str](), BudgetError.remedies
    if (returned := simulation.returned_bytes) > _REAL_SHARE * floor:
        causes.append(
            "Outputs other than the loss, such as logits, and their incoming gradients take "
            f"{format_size(returned)}."
        )
        remedies = ('pass outputs=["loss"] if the loss is among the outputs', *remedies)
    return BudgetError(floor, budget, tuple(groups.most_common()), tuple(causes), remedies)


def _label(held: Held) -> str:
    place = f" in {held.module}" if held.module else ""
    return f"{held.what}{place}" + (f" ({held.source})" if held.source else "")
