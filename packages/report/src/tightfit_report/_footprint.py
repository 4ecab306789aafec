"""The whole device: what the job holds beside the step, and over an iteration."""

from dataclasses import dataclass

Parts = dict[str, int]


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """In bytes, as the latest step began."""

    total: int | None = None
    """The most that the job may hold, if it was given a total or `auto`."""
    margin: int = 0
    """What is kept back from the total for the allocator."""
    parameters: int = 0
    buffers: int = 0
    batch: int = 0
    other: int = 0
    optimizer: str = ""
    """The classes of the optimizers that have been named or seen."""
    state: int = 0
    """Theirs, whether it exists yet or not."""
    assumed_state: int = 0
    """AdamW's, for the parameters whose optimizer is not known."""
    gradients: int = 0
    """A whole set, less those that are used up in backward."""
    accumulated: int = 0
    """The gradients of earlier micro-batches."""
    update: int = 0
    """The optimizer's temporaries."""


def phases(footprint: Footprint, step: int) -> dict[str, Parts]:
    """What is held at the height of each part of an iteration, for a step of that peak."""
    lasting = {
        "parameters": footprint.parameters,
        "buffers, batch, other": footprint.buffers + footprint.batch + footprint.other,
        "optimizer state": footprint.state + footprint.assumed_state,
    }
    found = {
        "Between iterations": lasting,
        "Forward and backward": lasting | {"gradients": footprint.accumulated, "step": step},
    }
    if footprint.gradients:
        found["Update"] = lasting | {"gradients": footprint.gradients, "update": footprint.update}
    return found


def highest(footprint: Footprint, step: int) -> Parts:
    return max(phases(footprint, step).values(), key=lambda parts: sum(parts.values()))
