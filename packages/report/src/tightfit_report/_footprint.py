"""What a job holds on its device in each phase of an iteration."""

from tightfit_remat import Footprint

Parts = dict[str, int]


def phases(footprint: Footprint, step: int) -> dict[str, Parts]:
    """Returns what is held at the peak of each phase of an iteration. `step` is the step's peak."""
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
