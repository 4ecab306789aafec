"""The emulated card: its memory as CPU tensors, and the thread that does its work.

Work runs on a thread of its own, so that no profiler, dispatch mode or autocast of the script sees
it. It has ended when `launch` returns, so streams never overlap. A CUDA graph keeps the work of its
capture, with the addresses that it had then, and does it at each replay.
"""

import ctypes
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils._pytree import tree_map

from tightfit_nullgpu._build import LIBRARY

_STUB = ctypes.CDLL(LIBRARY)
_THREAD = ThreadPoolExecutor(1, "null-gpu")
_captured: list[Callable[[], Any]] = []
_graphs = WeakKeyDictionary[torch.cuda.CUDAGraph, list[Callable[[], Any]]]()


class ContractError(Exception):
    """A kernel's input breaks an unchecked assumption, and would give wrong results on a GPU.

    This is not a RuntimeError, so that code which tolerates a kernel's refusal does not hide it.
    """


@dataclass(frozen=True)
class _Place:
    """The address and layout of a CUDA tensor. Unlike the tensor, it keeps no memory allocated."""

    address: int
    length: int
    dtype: torch.dtype
    layout: tuple[torch.Size, tuple[int, ...], int]
    is_conjugate: bool

    def view(self) -> torch.Tensor:
        if not (self.length and all(self.layout[0])):
            return torch.empty(self.layout[0], dtype=self.dtype)
        raw = (ctypes.c_char * (self.length * self.dtype.itemsize)).from_address(self.address)
        tensor = torch.frombuffer(raw, dtype=self.dtype).as_strided(*self.layout)
        return tensor.conj() if self.is_conjugate else tensor


def compute(work: Callable[..., Any], *args: Any) -> Any:
    """Returns `work(*args)`, with each CUDA tensor replaced by a CPU tensor on the same bytes."""
    return _THREAD.submit(_on_host, work, tree_map(_place, args)).result()


def launch(work: Callable[..., Any], *args: Any) -> None:
    """Like `compute`, but during a capture the work is kept for the graph's replays."""
    if torch.cuda.is_current_stream_capturing():
        _captured.append(partial(compute, work, *tree_map(_place, args)))
    else:
        compute(work, *args)


def random_state(generator: torch.Generator) -> Callable[[], tuple[int, int]]:
    """Returns a function that gives the next draw's seed and offset, called when that draw runs."""
    if not torch.cuda.is_current_stream_capturing():
        state = generator.initial_seed(), generator.get_offset()
        return lambda: state
    # A captured draw's offset is hidden. A replay draws new numbers, but not the ones eager would.
    place = len(_captured) + 1
    return lambda: (generator.initial_seed() ^ place, generator.get_offset())


@contextmanager
def muted() -> Iterator[None]:
    """A context in which this thread's copies to a card write nothing."""
    _STUB.null_mute(1)
    try:
        yield
    finally:
        _STUB.null_mute(0)


def install() -> None:
    _STUB.null_keep_values()
    graph: Any = torch.cuda.CUDAGraph
    real_end, real_replay = graph.capture_end, graph.replay

    def capture_end(self: torch.cuda.CUDAGraph) -> None:
        _graphs[self] = _captured.copy()
        _captured.clear()
        real_end(self)

    def replay(self: torch.cuda.CUDAGraph) -> None:
        real_replay(self)
        for work in _graphs[self]:
            work()

    graph.capture_end, graph.replay = capture_end, replay


def _place(value: Any) -> Any:
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not (isinstance(value, torch.Tensor) and value.is_cuda):
        return value
    storage, layout = value.untyped_storage(), (value.shape, value.stride(), value.storage_offset())
    length = storage.nbytes() // value.itemsize
    return _Place(storage.data_ptr(), length, value.dtype, layout, value.is_conj())  # type: ignore[arg-type]


def _on_host(work: Callable[..., Any], args: Any) -> Any:
    with torch.inference_mode():  # It may write to any tensor, one made in that mode too.
        return work(*tree_map(lambda x: x.view() if isinstance(x, _Place) else x, args))
