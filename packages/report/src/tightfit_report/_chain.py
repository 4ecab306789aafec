"""The links of a step that was planned as a chain of blocks."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class LinkReport:
    """One call of a block, or the compiled code around the blocks. Sizes are bytes."""

    name: str
    """The block's module path, or a few words such as `head`."""
    graph: int | None
    """The index in `Report.graphs` of the plan that it runs. None if it runs uncompiled."""
    why_uncompiled: str = ""
    activations: Literal["kept", "parked", "recomputed"]
    """What becomes of all that it saves. `recomputed` runs its whole forward again in backward."""
    input: Literal["kept", "parked", "rebuilt"]
    held_bytes: int
    """What it keeps on the device until its backward, with its input."""
    parked_bytes: int = 0
    forward_peak: int
    """The most that the whole step holds during this link's forward."""
    backward_peak: int
    flops: int = 0
    """The FLOPs that it runs beyond those of its graph. For uncompiled code they are estimated."""
    recomputed_flops: int = 0
    """The part of `flops` that repeats earlier work."""
