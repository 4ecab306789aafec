"""A step as a chain of links, in plain data. Sizes are bytes.

A link is one call of a block, or the compiled code around the blocks. Forwards run in the order of
the links, and backwards in reverse.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal, NamedTuple


class Rerun(NamedTuple):
    """What it takes to run a link's forward again in backward."""

    cost: float
    flops: int
    copies: int = 0
    """The snapshots of inputs that the script may change before then."""


class LinkOption(NamedTuple):
    """One way to run a link. Its peaks leave out the link's inputs."""

    plan: Hashable
    forward: int
    backward: int
    """The peak of its backward, with what was saved, the incoming gradient and the new ones."""
    held: int
    """What stays on the device from its forward until its backward."""
    cost: float
    recomputed: int = 0
    """The FLOPs that it runs beyond those of a plain step."""
    activations: Literal["kept", "parked", "recomputed"] = "kept"
    parks_input: bool = False
    parked: int = 0
    """What goes to the host. It is on the device while the next link runs, in both directions."""
    rerun: Rerun | None = None
    """None if its forward cannot run again, as it must to rebuild the next link's input."""


class ChainLink(NamedTuple):
    """One link, with the memory around it that no option changes."""

    options: tuple[LinkOption, ...]
    input: int = 0
    """The inputs that only this link holds, from its forward until its backward."""
    outputs: int = 0
    beside_forward: int = 0
    beside_backward: int = 0
    """All that is held during its backward and belongs to no link, such as gradients."""
    before: int = 0
    """The peak of the uncompiled code that leads up to it, apart from what earlier links hold."""
    follows: bool = False
    """True if its input is the previous link's output, and so can be rebuilt."""
    has_run: bool = False
    """True if its forward is over."""
    is_dropped: bool = False
    """True if its input is gone already, and must be rebuilt."""


@dataclass(frozen=True)
class Chain:
    links: tuple[ChainLink, ...]
    host: int = 0
    """The most that may be parked."""
    most_recomputed: float = float("inf")
    """The most FLOPs that the step may run beyond those of a plain step."""


@dataclass(frozen=True)
class ChainPlan:
    """For each link: its option, and whether its input is dropped and rebuilt in backward."""

    options: tuple[LinkOption, ...]
    rebuilt: tuple[bool, ...]
    peak: int

    @property
    def cost(self) -> float:
        return sum(o.cost for o in self.options) + sum(x.cost for x in self._reruns())

    @property
    def recomputed(self) -> int:
        return sum(o.recomputed for o in self.options) + sum(x.flops for x in self._reruns())

    def _reruns(self) -> list[Rerun]:
        pairs = zip(self.options, self.rebuilt[1:], strict=False)
        return [option.rerun for option, is_rebuilt in pairs if is_rebuilt and option.rerun]
