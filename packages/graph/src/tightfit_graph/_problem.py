"""A training step as plain, immutable data, and the schedules that run it."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, TypeVar

from tightfit_graph._sizes import Size, evaluate

_FORMAT = 3
_REACHED = 0.6
"""The share of its nominal rate that a kernel is taken to reach. No card has confirmed it."""
_OP_SIZES = ("flops", "scalar_ops", "traffic", "workspace", "gathers", "launches")
_Sized = TypeVar("_Sized", "Storage", "Op", "Problem")


@dataclass(frozen=True, slots=True)
class Storage:
    """One value in one block of memory. A view owns nothing: reading it reads its base.

    Each storage is made by one op and never changes. A write ends it and makes a new storage.
    """

    name: str
    bytes: Size
    role: Literal["input", "tangent", "value"] = "value"
    volatile: bool = False
    """An input or output that may be written after forward. Backward gets a snapshot of it."""
    movable: bool = False
    """Whether it may be parked on the host."""


@dataclass(frozen=True, slots=True)
class Op:
    """One call. `reads`, `makes` and `overwrites` are indices into `Problem.storages`.

    Ops of one name are copies of one call. They compute the same values into different storages.
    """

    name: str
    target: str
    reads: tuple[int, ...]
    makes: tuple[int, ...]
    side: Literal["forward", "backward", "either"]
    """Where it first runs. A forward op may run again in backward, never the other way round."""
    overwrites: tuple[int, ...] = ()
    flops: Size = 0
    """Arithmetic in matrix products, convolutions and fused attention."""
    scalar_ops: Size = 0
    """All other arithmetic, in units of one addition."""
    traffic: Size = 0
    """Bytes read and written when it runs as a kernel of its own."""
    workspace: Size = 0
    """Bytes held while it runs, above its inputs and outputs."""
    half: bool = False
    """Whether it computes in 16 bits or fewer."""
    seconds: float | None = None
    """Its time on its device, if it has been profiled."""
    fusion: Literal["inline", "loop"] | None = None
    """Consecutive fusible ops are one kernel, in which an `inline` result needs no memory."""
    once: str | None = None
    """Why it must run exactly once, in its traced order among such ops."""
    random: bool = False
    """It draws from the global generator. Its first run keeps its order; later ones replay it."""
    tag: Literal["save", "recompute"] | None = None
    """What the user's checkpointing asks for its results."""
    module: str = ""
    source: str = ""
    gathers: Size = 0
    """Bytes of a sharded parameter that it gathers from the ranks."""
    collective: bool = False
    chunk: int | None = None
    """The last chunk, counted from 0, of the rows or heads that it works on, if it is tiled."""
    feeds_checkpoint: bool = False
    """A checkpointed region starts from its result, which eager would therefore keep."""
    launches: Size = 1
    """The kernels that it starts. A loop over tiles starts many."""


@dataclass(frozen=True, slots=True)
class Symbol:
    name: str
    hint: int | None
    """Its value when traced. None if it depends on the data."""
    most: int | None
    """Its known upper bound."""


@dataclass(frozen=True, slots=True)
class Card:
    """The GPU that a step runs on. Rates are what a large kernel reaches in a second."""

    name: str
    flops: float
    half_flops: float
    scalar_ops: float
    bytes: float
    blas_workspace: int = 0
    """What cuBLAS allocates in each matrix product. It is 0 where torch keeps one for good."""
    link: float = 0.0
    """Bytes to the host or from it, for a card that is not here. That of any other is measured."""

    @staticmethod
    def nominal(
        name: str,
        flops: float,
        half_flops: float,
        bytes: float,
        blas_workspace: int,
        link: float = 0.0,
    ) -> "Card":
        """From the rates that its maker gives, in which a multiply-add counts as two FLOPs."""
        flops, half_flops, bytes = (_REACHED * rate for rate in (flops, half_flops, bytes))
        return Card(name, flops, half_flops, flops / 2, bytes, blas_workspace, _REACHED * link)


@dataclass(frozen=True, slots=True)
class Handover:
    """A gradient that autograd may be given before the backward ends.

    A hook may then change the gradient or its weight, so nothing may read either afterwards.
    """

    gradient: int
    weight: int
    workspace: int = 0
    """What autograd and the hooks hold while they take it."""
    stays: bool = False
    """Whether it becomes the weight's `.grad`. If not, it is added to that or used up."""


@dataclass(frozen=True, slots=True)
class Link:
    """The way to the host's memory, which all transfers share."""

    speed: float
    """Bytes in a second."""
    limit: int
    """The most bytes that may be parked there."""
    taken: int = 0
    """Those that other graphs have parked."""

    @property
    def room(self) -> int:
        return max(self.limit - self.taken, 0)


@dataclass(frozen=True, slots=True)
class Transfer:
    """One stay of a value on the host. Each moment is a number of ops that have run before it.

    Its copy out starts at `sent`, and its memory is `freed` once that is done. Its memory is taken
    again when it is `fetched`, and that copy is waited for where it is `needed`. At the boundary,
    the first two happen in forward and the others in backward.
    """

    storage: int
    sent: int
    freed: int
    fetched: int
    needed: int


@dataclass(frozen=True, slots=True)
class Problem:
    """`ops` is a valid order with no recomputation; its first `boundary` ops are the forward."""

    storages: tuple[Storage, ...]
    ops: tuple[Op, ...]
    boundary: int
    outputs: tuple[int, ...]
    """What forward returns. The caller is taken to hold it until the step ends."""
    gradients: tuple[int, ...]
    device: str = "cpu"
    epilogue: Size = 0
    """Bytes that autograd adds when it copies the gradients that it cannot adopt."""
    constants: int = 0
    """Bytes that tracing leaves behind, and that so count against the first step."""
    rng_state: int = 0
    """Bytes of one saved generator state."""
    symbols: tuple[Symbol, ...] = ()
    card: Card | None = None
    handovers: tuple[Handover, ...] = ()
    link: Link | None = None
    """None if nothing may be parked."""

    def at(self, sizes: Mapping[str, int] | None = None) -> "Problem":
        """The same problem with integers for sizes. A symbol not given takes its default."""
        if not self.symbols:
            return self
        values = self.sizes() | dict(sizes or {})

        def fixed(item: _Sized, *fields: str) -> _Sized:
            sizes: dict[str, Any] = {f: evaluate(getattr(item, f), values) for f in fields}
            return replace(item, **sizes)

        return replace(
            fixed(self, "epilogue"),
            storages=tuple(fixed(storage, "bytes") for storage in self.storages),
            ops=tuple(fixed(op, *_OP_SIZES) for op in self.ops),
            symbols=(),
        )

    def sizes(self) -> dict[str, int]:
        """Each symbol's traced value, or a data-dependent one's upper bound, if it has one."""
        known = {s.name: s.most if s.hint is None else s.hint for s in self.symbols}
        return {name: value for name, value in known.items() if value is not None}

    def to_json(self) -> str:
        """An internal format: only the same release is sure to read it."""
        return json.dumps({"version": _FORMAT, **asdict(self)})

    @staticmethod
    def from_json(text: str) -> "Problem":
        data = json.loads(text)
        if (version := data.pop("version", None)) != _FORMAT:
            raise ValueError(
                f"This problem is stored in format {version!r}, and this release reads {_FORMAT}. "
                "Extract it again."
            )
        lists = {"storages": Storage, "ops": Op, "symbols": Symbol, "handovers": Handover}
        for field, kind in lists.items():
            data[field] = [kind(**_with_tuples(item)) for item in data[field]]
        data["card"] = data["card"] and Card(**data["card"])
        data["link"] = data["link"] and Link(**data["link"])
        return Problem(**_with_tuples(data))


@dataclass(frozen=True, slots=True)
class Schedule:
    """Indices into `Problem.ops`, in running order. The first `boundary` are the forward.

    An op may appear several times. A read takes the latest copy of the storage, and a copy is
    freed after its last read.
    """

    ops: tuple[int, ...]
    boundary: int
    cuts: tuple[tuple[int, tuple[int, ...]], ...] = ()
    """Where the backward pauses: after how many of `ops`, and which gradients it hands over there.
    Autograd gets all others at the end."""
    transfers: tuple[Transfer, ...] = ()


def _with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()}
