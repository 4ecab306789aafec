"""Memory that backward needs, which may meanwhile be on the device, on the host, or nowhere."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from tightfit_chain import _torch
from tightfit_graph import Parked


class Box:
    """One storage. Autograd holds a box in its place, and asks for views of it in backward."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._alias: torch.Tensor | None = tensor.detach()
        self._version, self._device = _torch.version(tensor), tensor.device
        self.bytes = tensor.untyped_storage().nbytes()
        self._rebuild: Callable[[], torch.Tensor] | None = None
        self._parked: Parked | None = None

    @property
    def is_here(self) -> bool:
        return self._alias is not None

    @property
    def is_shared(self) -> bool:
        """True if something else holds the memory too, so that letting go would not free it."""
        return self._alias is not None and _torch.storage_users(self._alias) > 1

    def drop(self, rebuild: Callable[[], torch.Tensor]) -> None:
        self._rebuild, self._alias = rebuild, None

    def copy(self) -> None:
        """Takes a copy of its own, before the memory is written to."""
        if self._alias is not None:
            self._alias, self._version = _as_bytes(self._checked()).clone(), 0

    def park(self, limit: int) -> None:
        """Starts the copy to the host. `release` waits for it."""
        if self._alias is not None and not self._parked:
            if isinstance(self._checked(), _torch.FakeTensor):  # Their cache would keep its bytes.
                self._rebuild = torch.Tensor
            else:
                flat = _as_bytes(self._alias)
                self._parked = Parked(flat, limit)
                self._parked.start(flat, out=True)

    def release(self) -> None:
        """Frees the device's memory, if the value can be had again."""
        if self._parked and self._parked.wait:
            self._parked.finish()
        if self._parked or self._rebuild:
            self._alias = None

    def prefetch(self) -> None:
        if self._parked and self._alias is None:
            self._alias = torch.empty(self.bytes, dtype=torch.uint8, device=self._device)
            self._parked.start(self._alias, out=False)

    def storage(self) -> torch.UntypedStorage:
        self.prefetch()
        if self._parked and self._parked.wait:
            self._parked.finish()
        if self._alias is None:
            assert self._rebuild is not None
            self._alias = self._rebuild().detach()
        return (self._alias if self._parked or self._rebuild else self._checked()).untyped_storage()

    def _checked(self) -> torch.Tensor:
        assert self._alias is not None
        check_version(self._alias, self._version)
        return self._alias


class View(NamedTuple):
    """A tensor that lies in a box."""

    box: Box
    dtype: torch.dtype
    form: tuple[int, torch.Size, tuple[int, ...]]

    @staticmethod
    def of(box: Box, tensor: torch.Tensor) -> "View":
        return View(
            box, tensor.dtype, (int(tensor.storage_offset()), tensor.shape, tensor.stride())
        )

    def tensor(self) -> torch.Tensor:
        storage = self.box.storage()
        return torch.empty(0, dtype=self.dtype, device=storage.device).set_(storage, *self.form)


def check_version(tensor: torch.Tensor, version: int) -> None:
    """Raises as autograd does, which checks no tensor that is behind a saved-tensor hook."""
    if (now := _torch.version(tensor)) != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: a block's input or weight of shape {list(tensor.shape)} is at version "
            f"{now}; expected version {version} instead. Change it after backward(), or change a "
            "clone() of it."
        )


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
