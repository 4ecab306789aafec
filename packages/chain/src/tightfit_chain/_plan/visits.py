"""The links of a step as they were seen, and the history of earlier steps."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

from tightfit_chain._plan.anchors import Anchors
from tightfit_remat import Needs

Sizes = tuple[tuple[str, int], ...]
Weights = Mapping[int, int]
"""The bytes of each trained parameter's gradient, by a key of the parameter."""
Weigh = Callable[[Iterable[Any]], Weights]

_PATHS = 4
"""How many different paths through the model are remembered."""


class Offer(NamedTuple):
    """One plan that a link may run."""

    plan: Hashable
    needs: Needs
    recomputed: int


class Subject(Protocol):
    """What a link runs: a traced graph, or a block that is not compiled."""

    can_rerun: bool
    is_compiled: bool
    why: str
    """Why it is not compiled, if it is not."""

    def ready(self, sizes: Sizes, is_sure: bool) -> list[Offer]:
        """Returns the plans that need no compiling. If `is_sure`, they count no estimate."""

    def is_ready(self, plan: Hashable) -> bool: ...

    def others(self, sizes: Sizes, room: int) -> list[Offer]:
        """Returns the plans that could be compiled. Finding them may use `room` bytes."""

    def widen(self, sizes: Sizes, room: int, with_tiles: bool) -> bool:
        """Searches for more plans at these sizes. Returns False if there are none to find."""

    def lower(self, plan: Hashable, sizes: Sizes, room: int) -> None:
        """Makes one of the `others` ready. The compiler may then correct its figures."""

    def rounded(self, sizes: Sizes) -> Sizes:
        """Returns slightly larger sizes that many batches share."""


class Stretch(NamedTuple):
    """The uncompiled code that leads up to a link."""

    weights: Weights = MappingProxyType({})
    scratch: int = 0
    """The temporaries of its backward, as estimated from the autograd graph."""


@dataclass(frozen=True)
class Visit:
    """One link of one step. The last has no subject, and stands for the end of the forward."""

    place: tuple[str, int]
    """The link's name, and how many links of that name have come before it."""
    subject: Subject | None
    sizes: Sizes = ()
    volume: int = 0
    """The bytes of its largest input, by which uncompiled code is scaled."""
    other: int = 0
    """What the step holds as the link begins, and no link can let go of."""
    input: int = 0
    follows: bool = False
    copies: int = 0
    weights: Weights = field(default_factory=dict)
    taking: int = 0
    """What hooks and an update in backward take for one of its gradients."""
    before: Stretch = field(default_factory=Stretch)
    late: int = 0
    """What later links leave until its backward: gradients on their way past it, and results."""
    doubt: int = 0
    """The same, for gradients that come only if the script's loss reads more of the results."""

    def grown(self, factor: float, sizes: Sizes) -> "Visit":
        names = "volume", "other", "input", "late", "doubt"
        scaled = {name: math.ceil(getattr(self, name) * factor) for name in names}
        before = self.before._replace(scratch=math.ceil(self.before.scratch * factor))
        return replace(self, sizes=sizes, before=before, **scaled)


class Path(NamedTuple):
    """A whole step, and the sides of its arguments."""

    visits: tuple[Visit, ...]
    sides: tuple[int, ...]


class History:
    """The latest steps that ran with gradients, or those that ran without."""

    def __init__(self) -> None:
        self.paths: list[Path] = []
        """The latest step on each path, the latest first."""
        self.forward = defaultdict[Hashable, Anchors](Anchors)
        self.backward = defaultdict[Hashable, Anchors](Anchors)
        """The temporaries of the uncompiled code before each place."""
        self.gap = Anchors()
        """What other modules take between a forward that ends uncompiled and its backward."""

    def add(self, path: Path) -> None:
        others = (each for each in self.paths if _places(each.visits) != _places(path.visits))
        self.paths = [path, *others][:_PATHS]

    def like(self, seen: Sequence[Visit], sides: tuple[int, ...]) -> list[Visit]:
        """Returns the longest earlier step with the last of these links, at this step's sizes."""
        having = [path for path in self.paths if seen[-1].place in _places(path.visits)]
        if not having:
            return []
        path = max(having, key=lambda each: len(each.visits))
        values = dict(zip(path.sides, sides, strict=True)) if len(path.sides) == len(sides) else {}
        earlier, growth = {visit.place: visit for visit in path.visits}, 1.0
        for visit in seen:
            if (old := earlier.get(visit.place)) and old.subject is visit.subject and old.volume:
                values |= {a: b for (_, a), (_, b) in zip(old.sizes, visit.sizes, strict=True)}
                growth = visit.volume / old.volume
        return resized(path.visits, values, growth)


def resized(visits: Sequence[Visit], values: Mapping[int, int], growth: float) -> list[Visit]:
    """Returns the visits as they would be if each size changed as `values` says.

    A size that is not among those, such as the batch times the length, grows by `growth`.
    """
    if growth == 1 and all(old == new for old, new in values.items()):
        return list(visits)
    found, factor = [], growth
    for visit in visits:
        sizes = {name: values.get(size, size) for name, size in visit.sizes}
        unknown = [(size, name) for name, size in visit.sizes if size not in values]
        if len(unknown) == len(sizes) > 0:
            sizes[max(unknown)[1]] = math.ceil(max(unknown)[0] * growth)
        if sizes:
            factor = math.prod(sizes.values()) / max(math.prod(n for _, n in visit.sizes), 1)
        found.append(visit.grown(factor, tuple(sizes.items())))
    return found


def _places(visits: Sequence[Visit]) -> list[tuple[str, int]]:
    return [visit.place for visit in visits]
