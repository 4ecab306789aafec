"""The four ops of a transfer: `send` and `fetch` start a copy, `sent` and `fetched` wait for it.

What passes between them, and from forward to backward, is a *ticket*: a tensor with the value's
shape and one byte behind it. The value is parked for as long as its ticket lives, so autograd's own
rules free it, with `retain_graph` and after an error too.
"""

import weakref
from collections.abc import Sequence

import numpy as np
import torch

from tightfit_graph._offload.host import memory_of
from tightfit_graph._offload.space import Wait
from tightfit_graph._torch import plain_op

_CUDA_BLOCK = 512
"""The CUDA allocator's block size, in which plans count bytes. Aligned copies are faster too."""


class Parked:
    """Room on the host for a dense tensor. It is given back when this object is dropped."""

    def __init__(self, value: torch.Tensor, limit: int) -> None:
        self.memory, self.strides, self.limit = memory_of(value.device), value.stride(), limit
        padding = -value.nbytes % _CUDA_BLOCK if value.is_cuda else 0
        taken = self.memory.space.take(value.nbytes + padding, limit)
        weakref.finalize(self, self.memory.space.give_back, taken)
        self.parts = [*taken[:-1], *(last[: len(last) - padding] for last in taken[-1:])]
        self.wait: Wait | None = None

    def start(self, tensor: torch.Tensor, out: bool) -> None:
        self.wait = self.memory.copy(tensor, self.parts, out=out, limit=self.limit)

    def finish(self) -> None:
        wait, self.wait = self.wait, None
        assert wait is not None
        wait()


_PARKED: dict[int, Parked] = {}
"""Each parked value, by the address of its ticket's byte."""


def _ticket(parked: Parked, shape: Sequence[int]) -> torch.Tensor:
    byte = np.zeros(1, np.uint8)
    ticket = torch.from_numpy(byte).as_strided(shape, [0] * len(shape)).detach()
    _PARKED[address := ticket.untyped_storage().data_ptr()] = parked
    weakref.finalize(byte, _PARKED.pop, address)
    return ticket


def _behind(ticket: torch.Tensor) -> Parked:
    if parked := _PARKED.get(ticket.untyped_storage().data_ptr()):
        return parked
    raise RuntimeError(
        "Backward was given a copy of the tensor that stands for a parked value, so the value is "
        "lost. Run the step outside saved-tensor hooks that copy, or set remat.offload to never."
    )


def send(value: torch.Tensor, limit: int) -> torch.Tensor:
    (parked := Parked(value, limit)).start(value, out=True)
    return _ticket(parked, value.shape)


def sent(ticket: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """Waits for `send`. Taking `value` stops a compiler from reusing its buffer any earlier."""
    (parked := _behind(ticket)).finish()
    return _ticket(parked, value.shape)


def fetch(
    ticket: torch.Tensor, order: list[int], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """Starts the copy back, unreadable until `fetched`. `order` has the axes by falling stride."""
    parked = _behind(ticket)
    value = torch.empty_strided(ticket.shape, parked.strides, dtype=dtype, device=device)
    parked.start(value, out=False)
    return value


def fetched(value: torch.Tensor, ticket: torch.Tensor) -> None:
    _behind(ticket).finish()


def fake_ticket(value: torch.Tensor) -> torch.Tensor:
    return value.new_empty_strided(value.shape, [0] * value.dim(), dtype=torch.uint8, device="cpu")


def _fake_fetch(
    ticket: torch.Tensor, order: list[int], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    strides, step = [1] * len(order), 1
    for axis in reversed(order):
        strides[axis], step = step, step * ticket.shape[axis]
    return ticket.new_empty_strided(ticket.shape, strides, dtype=dtype, device=device)


SEND = plain_op("send", "(Tensor value, int limit) -> Tensor", send, lambda x, _: fake_ticket(x))
SENT = plain_op(
    "sent", "(Tensor ticket, Tensor value) -> Tensor", sent, lambda _, x: fake_ticket(x)
)
FETCH = plain_op(
    "fetch",
    "(Tensor ticket, int[] order, ScalarType dtype, Device device) -> Tensor",
    fetch,
    _fake_fetch,
)
FETCHED = plain_op("fetched", "(Tensor(a!) value, Tensor ticket) -> ()", fetched, lambda *_: None)
TRANSFERS = SEND, SENT, FETCH, FETCHED
