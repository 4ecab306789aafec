"""A tensor's place in a storage, kept without keeping the tensor."""

from dataclasses import dataclass
from typing import Any, Self

import torch

from tightfit_graphtree import _torch

PLAIN = (torch.Tensor, torch.nn.Parameter)


@dataclass(frozen=True, slots=True)
class View:
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int  # in bytes

    @classmethod
    def of(cls, tensor: torch.Tensor, origin: int = 0) -> Self:
        """Returns the view of `tensor`, with its offset counted from storage byte `origin`."""
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride(), offset(tensor) - origin)

    @property
    def span(self) -> int:
        """The bytes from its first element to the end of its last."""
        if 0 in self.shape:
            return 0
        last = sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))
        return (last + 1) * self.dtype.itemsize

    def on(self, storage: torch.UntypedStorage, origin: int = 0) -> torch.Tensor:
        first = (origin + self.offset) // self.dtype.itemsize
        blank = torch.empty(0, dtype=self.dtype, device=storage.device)
        return blank.set_(storage, first, self.shape, self.stride)

    def beside(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns this view as an alias of `tensor`, offset from that tensor's first element."""
        if self.dtype != tensor.dtype:
            return self.on(tensor.untyped_storage(), offset(tensor))
        if not self.offset and self.shape == tensor.shape and self.stride == tensor.stride():
            return tensor
        first = (offset(tensor) + self.offset) // self.dtype.itemsize
        return tensor.as_strided(self.shape, self.stride, first)


def offset(tensor: torch.Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.element_size()


def is_plain(tensor: torch.Tensor) -> bool:
    """True if a `View` and the bytes under it describe `tensor` completely."""
    return (
        type(tensor) in PLAIN
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
    )


def is_loss_like(value: Any) -> bool:
    """True for a float scalar. Callers keep those for logging, so they get a copy."""
    return isinstance(value, torch.Tensor) and not value.dim() and value.is_floating_point()


def unexpanded(tensor: torch.Tensor) -> torch.Tensor:
    """Returns `tensor` without its broadcast dimensions, which `copy_` refuses to write to."""
    stride = tensor.stride()
    if 0 not in stride:
        return tensor
    shape = [size if step else 1 for size, step in zip(tensor.shape, stride, strict=True)]
    return tensor.as_strided(shape, stride)


def as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return View(torch.uint8, (storage.nbytes(),), (1,), 0).on(storage)


def by_address(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a tensor at the same address that does not keep the memory alive."""
    storage = tensor.untyped_storage()
    return View.of(tensor).on(
        _torch.storage_at(storage.data_ptr(), storage.nbytes(), tensor.device)
    )
