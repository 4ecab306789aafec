"""What DDP, FSDP2 and ZeRO-3 do to a graph's parameters, and hold beside its plan."""

import weakref
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from tightfit_step import _torch
from tightfit_step._stand_ins import weight_behind
from tightfit_step._torch.ddp import is_distributed, running_ddp
from tightfit_step._torch.fsdp import FsdpGroup, fsdp_groups

_STEPS_WATCHED = 4
"""Engines start to prefetch once they have seen a step or two."""


def sharded_inputs(inputs: Sequence[Any]) -> dict[int, int]:
    """Returns the positions of the parameters that an engine has gathered and will empty again.

    With each come the bytes of gradient that stay. ZeRO-3 reduces into buffers that it already has.
    """
    shards = {id(whole): shard for group in fsdp_groups() for whole, shard in group.pairs}
    found = {i: 0 for i, x in enumerate(inputs) if _is_zero3(x)}
    return found | {
        i: _torch.local_bytes(shards[id(x)]) for i, x in enumerate(inputs) if id(x) in shards
    }


def at_rest(values: Sequence[Any], model: torch.nn.Module | None = None) -> list[Any]:
    """Returns the values as they are between steps.

    A shard takes the place of each parameter that an engine has gathered, and an offloaded
    weight that of its stand-in. DDP hands the backend fakes, in whose place come all its module's
    tensors.
    """
    groups = [*fsdp_groups(), *fsdp_groups([model] if model is not None else [])]
    shards = {id(whole): shard for group in groups for whole, shard in group.pairs}
    found = [x.ds_tensor if _is_zero3(x) else shards.get(id(x), x) for x in values]
    found = list(map(weight_behind, found))
    if (ddp := running_ddp()) is None or not any(map(_torch.is_fake, found)):
        return found
    return [*(x for x in found if not _torch.is_fake(x)), *ddp.parameters(), *ddp.buffers()]


def runs_collectives(modules: Iterable[torch.nn.Module]) -> bool:
    """True if the weights are split over ranks in a way that FSDP2's hooks do not undo."""
    if not is_distributed():
        return False
    groups = fsdp_groups(roots := list(modules))
    known = {id(shard) for group in groups for shard in group.shards}
    weights = (each for root in roots for each in root.parameters() if id(each) not in known)
    is_split = any(hasattr(each, "device_mesh") or _is_zero3(each) for each in weights)
    is_fsdp1 = any(hasattr(each, "_flat_param") for root in roots for each in root.modules())
    return is_split or is_fsdp1 or any(group.is_split_further for group in groups)


def is_gathered(tensor: torch.Tensor) -> bool:
    """True for a parameter that FSDP2 has gathered, and will empty again."""
    return any(whole is tensor for group in fsdp_groups() for whole, _ in group.pairs)


class Engines:
    """What the engines hold beside a step's plan. It keeps no parameter alive."""

    def __init__(self) -> None:
        self.lasting = 0
        """What they held as the latest call began."""
        self.holds_gradients = False
        """True if DDP's buckets are the gradients themselves, and are counted as those."""
        self.is_planned = False
        """True once a chain counts FSDP2's gathers and reductions, link by link."""
        self.steps = 0
        """How many steps have begun."""
        self._passing, self._seen = 0, WeakIdKeyDictionary()
        self._ddp: Callable[[], DistributedDataParallel | None] = lambda: None
        self._has_skipped_sync = False

    @property
    def bytes(self) -> int:
        return self.lasting + self._passing * (not self.is_planned)

    def note_ddp(self, ddp: object) -> None:
        if isinstance(ddp, DistributedDataParallel):
            self._ddp = weakref.ref(ddp)

    def read(self, parameters: Container[torch.Tensor]) -> None:
        """Reads what the engines hold for a job with these parameters. Call it between steps."""
        if not is_distributed():
            return
        self.note_ddp(running_ddp())
        buckets = 0
        if (ddp := self._ddp()) is not None:
            self._has_skipped_sync |= not ddp.require_backward_grad_sync
            self.holds_gradients = ddp.gradient_as_bucket_view and not self._has_skipped_sync
            trained = (each for each in ddp.parameters() if each.requires_grad)
            buckets = 0 if self.holds_gradients else sum(map(_torch.local_bytes, trained))
        ours = _of_models_with(lambda group: any(x in parameters for x in group.shards[:1]))
        self.lasting = buckets + sum(group.held for group in ours)

    def note(self, inputs: Iterable[Any]) -> None:
        """Takes in the inputs of a forward that is about to run."""
        if self.is_planned or not is_distributed():
            return
        if self._ddp() is None and running_ddp() is not None:  # DDP lies inside the step.
            self.read(())
        if self.steps <= _STEPS_WATCHED:
            self._seen.update((x, None) for x in inputs if isinstance(x, torch.nn.Parameter))
            self._passing = max(self._passing, self._fsdp() + self._zero3())

    def _fsdp(self) -> int:
        """Returns the bytes of what stays gathered or unreduced, and four times the largest group.

        The four are the group in use, the next one's gather, and the gradients in two reductions.
        """
        ours = _of_models_with(lambda group: any(whole in self._seen for whole, _ in group.pairs))
        sizes = [group.bytes(lambda _: False) for group in ours]
        staying = sum(each.after_forward + each.unreduced for each in sizes)
        return staying + 4 * max((each.gathered for each in sizes), default=0)

    def _zero3(self) -> int:
        """Returns what ZeRO-3 has gathered just now, with all that it keeps and prefetches."""
        return sum(map(_torch.local_bytes, filter(_is_zero3, self._seen)))


def _of_models_with(is_ours: Callable[[FsdpGroup], bool]) -> list[FsdpGroup]:
    groups = fsdp_groups()
    roots = {group.root for group in groups if is_ours(group)}
    return [group for group in groups if group.root in roots]


def _is_zero3(value: Any) -> bool:
    return isinstance(value, torch.nn.Parameter) and hasattr(value, "ds_tensor")
