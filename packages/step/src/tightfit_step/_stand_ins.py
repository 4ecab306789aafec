"""The parameter that takes the place of an offloaded weight for one forward and its backward.

It is on the device, and has memory only while it is filled. Whatever autograd has saved of it lies
in the same storage, and so comes and goes with it.
"""

import weakref
from typing import Any

import torch

from tightfit_graph import Copier, Wait
from tightfit_step import _torch
from tightfit_step._torch.offload import bar_access, parameter_like, unallocated_like, unversioned

_OWNER = "_tightfit_stand_in"
_EMPTY = (
    "This weight is offloaded, and is on the device only while its own block runs, in forward and "
    "in a first-order backward. Read it through its module, outside the call. Or turn offload off."
)


def stand_in_of(value: object) -> "StandIn | None":
    """Returns what manages this parameter, if it stands in for a weight."""
    return vars(value).get(_OWNER) if isinstance(value, torch.Tensor) else None


def weight_behind(value: Any) -> Any:
    """Returns the weight that a parameter stands in for. Any other value is returned as it is."""
    return owner.weight if (owner := stand_in_of(value)) else value


class StandIn:
    """The memory of one such parameter. The parameter holds this, and is held weakly."""

    def __init__(self, weight: torch.Tensor, device: torch.device, copier: Copier) -> None:
        self.weight, self._copier, self._is_real = weight, copier, not _torch.is_fake(weight)
        self.is_written = False
        """True if it has been changed in place since it was last filled."""
        self.is_replaced = False
        """True if the forward has given it other memory, which cannot be emptied."""
        self._weight_version = _torch.version(weight)
        self._wait: Wait | None = None
        self._aliases = list[tuple[torch.Tensor, int]]()
        self._parameter: weakref.ref[torch.Tensor]
        with torch.inference_mode(False):
            self._near = unallocated_like(weight, device)
        self._storage, self.is_filled = self._near.untyped_storage(), False

    def parameter(self) -> torch.Tensor:
        """Makes the parameter, which has the weight's class and attributes."""
        with torch.inference_mode(False):
            made = parameter_like(self.weight, self._near)
        vars(made)[_OWNER], self._parameter = self, weakref.ref(made)
        self.note_alias(made.detach())
        self._bar()
        return made

    def note_alias(self, alias: torch.Tensor) -> None:
        """Watches a tensor on its memory that has a version of its own."""
        self._aliases.append((alias, _torch.version(alias)))

    def start(self) -> None:
        """Starts to fill it."""
        if self.is_filled:
            return
        if (now := _torch.version(self.weight)) != self._weight_version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: an offloaded weight of shape {list(self.weight.shape)} is at "
                f"version {now}; expected version {self._weight_version} instead. Change it after "
                "backward()."
            )
        bar_access(self._storage, None)
        try:
            self._storage.resize_(self.weight.nbytes)
        except BaseException:
            self._bar()
            raise
        self.is_filled = True
        self._wait = self._copier.fetch(self._near, unversioned(self.weight))

    def wait(self) -> None:
        wait, self._wait = self._wait, None
        if wait:
            wait()

    def empty(self) -> None:
        """Frees its memory. What the forward has written to it goes to the weight first."""
        if not self.is_filled:
            return
        self.wait()
        try:
            self._write_back()
        finally:
            self._storage.resize_(0)
            self.is_filled = False
            self._bar()

    def _write_back(self) -> None:
        aliases, self._aliases = self._aliases, self._aliases[:1]
        self._aliases[:1] = [(alias, _torch.version(alias)) for alias, _ in aliases[:1]]
        self.is_written |= any(_torch.version(alias) != seen for alias, seen in aliases)
        new = self._near
        own = None if self.is_replaced else self._parameter()
        if own is not None and own.untyped_storage() is not self._storage:
            new, self.is_written, self.is_replaced = unversioned(own), True, True
            if (new.shape, new.dtype) != (self.weight.shape, self.weight.dtype):
                raise RuntimeError(
                    f"The forward has replaced an offloaded weight of shape "
                    f"{list(self.weight.shape)} by one of another shape or dtype, which is lost. "
                    "Make that change before the call, or turn offload off."
                )
        if self.is_written:
            self._copier.send(new, unversioned(self.weight))()
            self._copier.finish()
            self.is_written = False

    def _bar(self) -> None:
        if self._is_real:
            bar_access(self._storage, _EMPTY)
