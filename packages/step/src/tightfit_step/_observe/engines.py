"""What DDP, FSDP2 and ZeRO-3 do to a graph's parameters, and hold beside its plan."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from tightfit_step import _torch

_STEPS_WATCHED = 4
"""Engines start to prefetch once they have seen a step or two."""


def sharded_inputs(inputs: Sequence[Any]) -> dict[int, int]:
    """Returns the positions of the parameters that an engine has gathered and will empty again.

    With each come the bytes of gradient that stay. ZeRO-3 reduces into buffers that it already has.
    """
    shards = {id(whole): shard for group in _torch.fsdp_groups() for whole, shard in group.pairs}
    found = {i: 0 for i, x in enumerate(inputs) if _is_zero3(x)}
    return found | {
        i: _torch.local_bytes(shards[id(x)]) for i, x in enumerate(inputs) if id(x) in shards
    }


def at_rest(values: Sequence[Any], model: torch.nn.Module | None = None) -> list[Any]:
    """Returns the values, with its shard in the place of each parameter that an engine gathered."""
    groups = _torch.fsdp_groups(model)
    shards = {id(whole): shard for group in groups for whole, shard in group.pairs}
    return [x.ds_tensor if _is_zero3(x) else shards.get(id(x), x) for x in values]


class Engines:
    """Estimates the most that the engines hold at once. It keeps no parameter alive."""

    def __init__(self) -> None:
        self.bytes = 0
        self.lasting = 0
        """The part that they also hold between steps."""
        self.steps = 0
        """How many steps have begun."""
        self._seen = WeakIdKeyDictionary()

    def note(self, inputs: Iterable[Any]) -> None:
        """Takes in the inputs of a forward that is about to run."""
        if self.steps > _STEPS_WATCHED or not _torch.is_distributed():
            return
        self._seen.update((x, None) for x in inputs if isinstance(x, torch.nn.Parameter))
        self.lasting = max(self.lasting, _ddp_buckets())
        self.bytes = max(self.bytes, self.lasting + self._fsdp() + self._zero3())

    def _fsdp(self) -> int:
        """Returns the bytes of the groups that stay gathered, and four times the largest.

        The four are the group in use, the next one's gather, and the gradients in two reductions.
        """
        groups = _torch.fsdp_groups()
        roots = {g.root for g in groups if any(whole in self._seen for whole, _ in g.pairs)}
        ours = [group for group in groups if group.root in roots]
        lasting = sum(group.bytes for group in ours if not group.reshards)
        return lasting + 4 * max((group.bytes for group in ours), default=0)

    def _zero3(self) -> int:
        """Returns what ZeRO-3 has gathered just now, with all that it keeps and prefetches."""
        return sum(map(_torch.local_bytes, filter(_is_zero3, self._seen)))


def _ddp_buckets() -> int:
    module = _torch.running_ddp()
    parameters = module.parameters() if module is not None else ()
    return sum(_torch.local_bytes(each) for each in parameters if each.requires_grad)


def _is_zero3(value: Any) -> bool:
    return isinstance(value, torch.nn.Parameter) and hasattr(value, "ds_tensor")
