"""A training step as plain, immutable data, and the schedules that run it."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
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
    """True if the value may be offloaded to the host."""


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
    """Where the op first runs. A forward op may run again in backward, but not the reverse."""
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
    """True if the op computes in 16 bits or fewer."""
    seconds: float | None = None
    """The op's time on its device, if it has been profiled."""
    fusion: Literal["inline", "loop"] | None = None
    """Consecutive fusible ops are one kernel, in which an `inline` result needs no memory."""
    once: str | None = None
    """Why the op must run exactly once, in traced order among such ops. None if it may repeat."""
    random: bool = False
    """True if the op uses the global generator. First runs keep their order; others are replays."""
    tag: Literal["save", "recompute"] | None = None
    """What the user's checkpointing asks for its results."""
    module: str = ""
    source: str = ""
    gathers: Size = 0
    """Bytes of a sharded parameter that the op gathers from the ranks."""
    collective: bool = False
    chunk: int | None = None
    """For a tiled op, the index of its last tile of rows or heads."""
    feeds_checkpoint: bool = False
    """True if its result is an input of a checkpointed region, which eager would save."""
    launches: Size = 1
    """The number of kernels that the op launches. A loop over tiles launches many."""


@dataclass(frozen=True, slots=True)
class Symbol:
    name: str
    hint: int | None
    """Its value when traced. None if it depends on the data."""
    most: int | None
    """Its known upper bound."""


@dataclass(frozen=True, slots=True)
class Card:
    """The GPU that a step runs on. Rates are per second, as a large kernel reaches them."""

    name: str
    flops: float
    half_flops: float
    scalar_ops: float
    bytes: float
    blas_workspace: int = 0
    """Bytes that cuBLAS allocates in each matmul, or 0 if torch keeps a permanent workspace."""
    link: float = 0.0
    """Bytes per second to or from the host, for a GPU that is absent. A present one is measured."""

    @staticmethod
    def nominal(
        name: str,
        flops: float,
        half_flops: float,
        bytes: float,
        blas_workspace: int,
        link: float = 0.0,
    ) -> "Card":
        """Returns a card from its data sheet's rates, in which a multiply-add is two FLOPs."""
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
    """Bytes that autograd and the hooks allocate while they take the gradient."""
    stays: bool = False
    """True if the gradient becomes the weight's `.grad`, and is not accumulated or consumed."""


@dataclass(frozen=True, slots=True)
class Link:
    """The connection to the host's memory, which all offload transfers share."""

    speed: float
    """Bytes per second."""
    limit: int
    """The most bytes that may be parked there."""
    taken: int = 0
    """Bytes that other graphs have parked."""

    @property
    def room(self) -> int:
        return max(self.limit - self.taken, 0)


@dataclass(frozen=True, slots=True)
class Transfer:
    """One value's trip to the host and back. Each time is the number of ops that have run before.

    The copy to the host starts at `sent`, and device memory is released at `freed`. The copy back
    allocates and starts at `fetched`, and is waited for at `needed`. At the boundary, the first two
    happen in forward and the other two in backward.
    """

    storage: int
    sent: int
    freed: int
    fetched: int
    needed: int


@dataclass(frozen=True, slots=True)
class Problem:
    """A training step. `ops` is a valid order with no recomputation, split at `boundary`."""

    storages: tuple[Storage, ...]
    ops: tuple[Op, ...]
    boundary: int
    outputs: tuple[int, ...]
    """The storages that forward returns. The caller is assumed to hold them until the step ends."""
    gradients: tuple[int, ...]
    device: str = "cpu"
    epilogue: Size = 0
    """Bytes of the copies that autograd makes of gradients that it cannot use as `.grad`."""
    constants: int = 0
    """Bytes that tracing leaves behind, and that so count against the first step."""
    rng_state: int = 0
    """Bytes of one saved generator state."""
    symbols: tuple[Symbol, ...] = ()
    card: Card | None = None
    handovers: tuple[Handover, ...] = ()
    link: Link | None = None
    """The link for offload, or None if nothing may be offloaded."""

    def at(self, sizes: Mapping[str, int] | None = None) -> "Problem":
        """Returns the problem with integer sizes. A symbol not given takes its default."""
        if not self.symbols:
            return self
        value = cache(partial(evaluate, symbols=self.sizes() | dict(sizes or {})))

        def fixed(item: _Sized, *fields: str) -> _Sized:
            sizes: dict[str, Any] = {field: value(getattr(item, field)) for field in fields}
            return replace(item, **sizes)

        return replace(
            fixed(self, "epilogue"),
            storages=tuple(fixed(storage, "bytes") for storage in self.storages),
            ops=tuple(fixed(op, *_OP_SIZES) for op in self.ops),
            symbols=(),
        )

    def flops_at(self, sizes: Mapping[str, int]) -> int:
        """Returns the FLOPs of a step that runs each op once."""
        return sum(evaluate(op.flops, sizes) for op in self.ops)

    def sizes(self) -> dict[str, int]:
        """Returns each symbol's traced value, or the upper bound of a data-dependent one."""
        known = {s.name: s.most if s.hint is None else s.hint for s in self.symbols}
        return {name: value for name, value in known.items() if value is not None}

    def to_json(self) -> str:
        """Returns the problem in an internal format, which only this release is sure to read."""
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
