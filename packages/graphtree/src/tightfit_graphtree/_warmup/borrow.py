"""Lets an uncaptured call keep its buffers in the idle parts of the arena.

Under a byte limit the arena is already most of what may be held, so a call that allocated beside
it would come close to doubling the peak.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tightfit_graphtree import _ops, _torch
from tightfit_graphtree._memory.arena import Arena
from tightfit_graphtree._torch import Op
from tightfit_graphtree._view import View, as_bytes, is_plain

_SMALLEST = 4096  # less is not worth a search, and a kept scalar should not pin a segment


@dataclass(frozen=True)
class Borrower:
    arena: Arena
    step: int

    def run(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Calls `op`, and returns its new results in the arena where there is room."""
        if _ops.is_collective(op):  # its result may still be on the way
            return _ops.run(op, args, kwargs)
        if (target := self._target(op, args, kwargs)) is not None:
            if not _ops.is_uninitialised(op):
                launch = _ops.into(op, args, kwargs, [target])
                assert launch is not None
                launch[0](*launch[1], **launch[2])
            return target
        given = [t.untyped_storage() for t in _torch.tensors_in((args, kwargs)) if is_plain(t)]
        moved: dict[torch.UntypedStorage, torch.UntypedStorage | None] = dict.fromkeys(given)

        def move(tensor: torch.Tensor) -> torch.Tensor:
            if not is_plain(tensor) or tensor.device != self.arena.device.where:
                return tensor
            old = tensor.untyped_storage()
            if old not in moved:
                moved[old] = new = self._storage(old.nbytes())
                if new is not None:
                    as_bytes(new).copy_(as_bytes(old))
            new = moved[old]
            return tensor if new is None else View.of(tensor).on(new)

        return _torch.map_tensors(move, _ops.run(op, args, kwargs))

    def _target(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.Tensor | None:
        """Returns arena memory for `op`'s single result, if `op` can be sized and write into it."""
        schema = _torch.schema(op)
        tensors = _torch.tensors_in((args, kwargs))
        places = {t.device for t in tensors} | {kwargs.get("device") or self.arena.device.where}
        if (
            schema is None
            or len(schema.returns) != 1
            or not (_ops.is_uninitialised(op) or _ops.has_destination(op))
            or not (tensors or kwargs.get("device"))
            or places != {self.arena.device.where}
            or kwargs.get("pin_memory")
            or not all(map(is_plain, tensors))
            or _ops.objection(op, args, kwargs)
        ):
            return None
        args, kwargs = _torch.map_tensors(_without_data, (args, kwargs))
        try:
            shape = op(*args, **(kwargs | {"device": "meta"} if "device" in kwargs else kwargs))
        except (RuntimeError, NotImplementedError):
            return None  # no shape function, or bad arguments that the real call will report
        view = View.of(shape)
        storage = self._storage(view.offset + view.span)
        return None if storage is None else view.on(storage)

    def _storage(self, nbytes: int) -> torch.UntypedStorage | None:
        start = self.arena.smallest_gap(nbytes) if nbytes >= _SMALLEST else None
        return None if start is None else self.arena.lease(start, nbytes, None, 0, self.step)


def _without_data(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
