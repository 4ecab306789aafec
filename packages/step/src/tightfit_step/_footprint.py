"""All that a job holds on its device beside the step, and what that leaves of a total."""

import math
from dataclasses import dataclass

from tightfit_remat import BudgetError
from tightfit_step._budget import spell_size

UPDATE = "No plan of the step can lower that."


@dataclass(frozen=True)
class Margin:
    """What an allocator takes from the device above the bytes that it hands out."""

    share: float = 0.0
    bytes: int = 0
    fragmentation: float = 1.0
    """A factor on what comes and goes."""

    def of(self, total: int) -> int:
        return int(self.share * total) + self.bytes

    def total_for(self, lasting: int, passing: int) -> int:
        needed = lasting + math.ceil(passing * self.fragmentation) + self.bytes
        return math.ceil(needed / (1 - self.share)) + 1


@dataclass(frozen=True)
class Footprint:
    parameters: int = 0
    buffers: int = 0
    batch: int = 0
    """With the earlier batches and results that the caller still holds."""
    other: int = 0
    """Other tensors on a card, a distributed engine's, and a pending forward's."""
    optimizer: str = ""
    state: int = 0
    assumed_state: int = 0
    gradients: int = 0
    """A whole set, less those that are used up in backward."""
    accumulated: int = 0
    """`gradients` if the step adds to them, and otherwise 0."""
    update: int = 0
    """The optimizer's temporaries."""

    @property
    def lasting(self) -> int:
        return self.parameters + self.buffers + self.batch + self.other + self.state

    def total_for_update(self, margin: Margin) -> int:
        return margin.total_for(self.lasting + self.gradients, self.update)

    def refuse_update(self, total: int, margin: Margin) -> BudgetError:
        needed = self.total_for_update(margin)
        remedies = ["tightfit.step_in_backward(optimizer), which keeps no gradients"]
        if margin.total_for(self.lasting + self.gradients, 0) <= total:
            remedies.insert(0, "the optimizer's fused=True or foreach=False, which copy less")
        if not self.gradients or margin.total_for(self.lasting, 0) > total:
            remedies = []
        remedies += ["an optimizer with less state", "fewer trained parameters, as with LoRA"]
        parts = self._parts({"gradients": self.gradients, "temporaries": self.update}, needed)
        return BudgetError(
            f"{self.optimizer}'s update needs a total of {_rounded(needed)} ({needed} bytes), and "
            f"there are {_rounded(total)}. {UPDATE}\nThat is {parts}.\n"
            f"Raise the total, or use {'; '.join(remedies[:-1])}; or {remedies[-1]}.",
            needed,
        )

    def refuse_step(self, total: int, margin: Margin, error: BudgetError, held: int) -> BudgetError:
        """`error` is about the step alone. `held` stands beside it, and is not `lasting`."""
        needed = margin.total_for(self.lasting + held, error.floor)
        parts = self._parts({"gradients": held, "the step's own tensors": error.floor}, needed)
        floor = max(needed, self.total_for_update(margin))
        floor += math.ceil(self.assumed_state / (1 - margin.share))
        later = ", which also leaves room for AdamW's state" if self.assumed_state else ""
        details = [line for line in str(error).splitlines() if "budget" not in line]
        return BudgetError(
            f"A total of {_rounded(total)} is below the lowest found for this job, "
            f"{_rounded(needed)}.\nThat is {parts}.\n"
            + "".join(f"{line}\n" for line in details)
            + f"Raise the total to {spell_size(floor)}{later}, or lower the batch size.",
            floor,
        )

    def _parts(self, more: dict[str, int], needed: int) -> str:
        parts = {
            "parameters": self.parameters,
            "buffers": self.buffers,
            "optimizer state": self.state,
            "batches and results": self.batch,
            "other tensors, such as those of a forward that waits for its backward": self.other,
            **more,
        }
        parts["margin"] = needed - sum(parts.values())
        return ", ".join(f"{_rounded(size)} of {what}" for what, size in parts.items() if size)


def _rounded(size: int) -> str:
    units = ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)
    name, scale = next((unit for unit in units if size >= unit[1]), ("B", 1))
    return f"{round(size / scale, 2):g} {name}"
