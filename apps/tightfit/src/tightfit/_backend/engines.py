"""Finds the distributed engine that a call runs under, and has DDP's ranks stop together."""

import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch.nn.parallel import DistributedDataParallel

from tightfit import _torch
from tightfit_adapters import MarkedError
from tightfit_step import FsdpGroup, Ranks, fsdp_groups, running_ddp, waits_for_every_rank


def has_ranks() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


class Engines(NamedTuple):
    """The engines of one call."""

    groups: tuple[FsdpGroup, ...] = ()
    replicas: tuple[DistributedDataParallel, ...] = ()
    """The DDP wrappers that are called inside the step."""
    is_inside_ddp: bool = False
    ddp: DistributedDataParallel | None = None
    """The wrapper whose every call is a step. Ranks may call a part of a model unevenly."""

    @staticmethod
    def of(roots: Collection[torch.nn.Module]) -> "Engines":
        if not has_ranks():
            return Engines()
        inside = tuple(each for each in roots if isinstance(each, DistributedDataParallel))
        around = running_ddp()
        is_direct = around is not None and _torch.uncompiled(around.module) in roots
        ddp = around if is_direct else next(iter(inside), None)
        return Engines(tuple(fsdp_groups(roots)), inside, around is not None, ddp)

    @property
    def has_any(self) -> bool:
        return bool(self.groups or self.replicas) or self.is_inside_ddp

    def sharding_ranks(self) -> Ranks | None:
        """Returns the ranks that must make this call too, since it will gather or reduce."""
        if self.groups and (torch.is_grad_enabled() or not all(x.is_gathered for x in self.groups)):
            return Ranks.of([rank for group in self.groups for rank in group.ranks])
        return None


class Replicas:
    """One model's steps under DDP. A forward whose gradients will be reduced ends in a round."""

    def __init__(self) -> None:
        self._latest: Callable[[], object] = lambda: None

    @contextmanager
    def together(self, ddp: DistributedDataParallel | None) -> Iterator[None]:
        """Has an error of any rank's forward raised on all of them, before any backward waits."""
        if ddp is None or not (
            torch.is_grad_enabled() and ddp.training and waits_for_every_rank(ddp)
        ):
            yield
            return
        ranks = Ranks.of(torch.distributed.get_process_group_ranks(ddp.process_group))
        if self._latest() is not ddp:  # A trainer has started over, as with a smaller batch.
            self._latest = weakref.ref(ddp)
            ranks.start_anew()
        is_synced = ddp.require_backward_grad_sync
        try:
            yield
        except Exception as error:
            cause = getattr(error, "inner_exception", error)  # Dynamo wraps a backend's errors.
            if not isinstance(cause, MarkedError):  # After that one the call is made again.
                ranks.tell(cause, skips_round=is_synced)
            raise
        if is_synced:
            ranks.least()
