"""What the weights that are off the device hold on it, at each place of a step.

While a block runs, the next one's weights arrive. In backward the gradients of the block before
are still leaving too. The weights around the blocks are large, so nothing else moves beside them.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tightfit_chain._plan.engine import Beside
from tightfit_chain._plan.visits import Visit


class Moved(NamedTuple):
    """The bytes of some weights that are off the device, and of their gradients."""

    weights: int = 0
    gradients: int = 0


@dataclass(frozen=True)
class Streams:
    blocks: Mapping[str, Moved] = field(default_factory=dict)
    following: Mapping[str, str] = field(default_factory=dict)
    tables: Sequence[Moved] = ()
    """The embeddings, each of which is on the device only while it is looked up."""
    head: Moved = field(default_factory=Moved)
    """What is read after the blocks. It stays until its backward, which comes first."""
    keys: Collection[int] = ()
    """The gradients that leave as they are made."""
    adding: int = 0
    """The memory through which those are added to earlier ones."""
    overlaps: bool = False
    """True on a card, where copies run beside compute and beside those that go the other way."""

    def __bool__(self) -> bool:
        return bool(self.keys)

    def beside(self, visits: Sequence[Visit], has_backward: bool) -> list[Beside]:
        names, nothing = [visit.place[0] for visit in visits], Moved()
        links, after = Counter(names), self._after_blocks(names)
        earlier = {later: name for name, later in self.following.items()}
        found, held, leaving, latest = list[Beside](), 0, 0, ""
        for index, name in reversed(list(enumerate(names))):
            own, forward, before = self.blocks.get(name), 0, 0
            if index >= after:
                forward = before = held = self.head.weights
                held += self.head.gradients * (index < len(names) - 2)
            elif own is not None:
                forward = (
                    own.weights + self.blocks.get(self.following.get(name, ""), nothing).weights
                )
                before = forward if visits[index].place[1] else own.weights * (name in earlier)
                if name != latest:
                    leaving, latest = self.blocks.get(latest, nothing).gradients, name
                held = own.weights + self.blocks.get(earlier.get(name, ""), nothing).weights
                held += leaving + own.gradients * (links[name] > 1)
            backward = (held + self.adding) * has_backward
            # Gradients are still leaving when the code before their link runs its backward.
            left = own.gradients * has_backward if own and visits[index].before.weights else 0
            found.append(Beside(forward, backward, before, backward + left))
        return found[::-1]

    def _after_blocks(self, names: Sequence[str]) -> int:
        return max((i + 1 for i, name in enumerate(names) if name in self.blocks), default=0)
