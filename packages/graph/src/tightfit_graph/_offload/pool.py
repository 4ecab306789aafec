"""Memory off the device: for weights, gradients and state, and for what a card parks.

Its tensors are ordinary CPU tensors. For a card they lie in pinned memory, and for a CPU in a
mapped file that has no name. Each takes whole pages and no more, where torch would round pinned
memory up to a power of two. Its pages return to the pool when the last tensor on them is dropped,
and serve the next tensor of that size.
"""

import ctypes
import mmap
import os
import tempfile
import threading
import warnings
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable
from contextlib import suppress

import torch

from tightfit_graph import _torch
from tightfit_graph._offload.file import failure

_EXTENT = 2**30
"""A file is mapped at least this many bytes at a time, since each mapping takes a descriptor."""
_PORTABLE = 1  # cudaHostRegisterPortable
_AWAY = weakref.WeakSet[torch.UntypedStorage]()


def is_away(tensor: torch.Tensor) -> bool:
    """True for a tensor in a pool's memory, which takes none of the device's."""
    is_plain = tensor.layout is torch.strided and not hasattr(tensor, "__tensor_flatten__")
    return bool(_AWAY) and is_plain and tensor.untyped_storage() in _AWAY


def disown(tensors: Iterable[torch.Tensor]) -> None:
    """Has these count as ordinary CPU tensors from now on. They stay where they are."""
    _AWAY.difference_update([each.untyped_storage() for each in tensors if is_away(each)])


class _Pages:
    """A part of a mapping."""

    def __init__(self, mapping: mmap.mmap, start: int, size: int) -> None:
        self.mapping, self.start, self.size = mapping, start, size

    def array(self) -> ctypes.Array[ctypes.c_char]:
        return (ctypes.c_char * self.size).from_buffer(self.mapping, self.start)


class Pool:
    """The memory off one kind of device."""

    def __init__(self, is_card: bool) -> None:
        self.size = 0
        """The bytes that it has taken from the system."""
        self._source = _Pinned() if is_card else _Mapped()
        self._idle = defaultdict[int, list[_Pages]](list)
        self._returned, self._lock = deque[_Pages](), threading.Lock()

    @property
    def used(self) -> int:
        with self._lock:
            return self.size - self._collect()

    def empty_like(self, like: torch.Tensor, limit: int) -> torch.Tensor:
        """Returns a tensor of the same form, with a storage of its own. `like` may be a meta."""
        with _torch.outside_tracing(), torch.inference_mode(False):
            form = torch.empty_like(like, device="meta")
            array = self._take(-(-form.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE, limit)
            flat = torch.frombuffer(array, dtype=torch.uint8, count=form.nbytes)
            made = torch.empty(0, dtype=form.dtype, device="cpu")
            made.set_(flat.untyped_storage(), 0, form.shape, form.stride())
        _AWAY.add(made.untyped_storage())
        return made

    def trim(self) -> None:
        """Gives back the pages that no tensor uses. No copy may be under way."""
        with self._lock:
            self._trim()

    def _take(self, size: int, limit: int) -> ctypes.Array[ctypes.c_char]:
        with self._lock:
            used = self.size - self._collect()
            if self._idle[size]:
                pages = self._idle[size].pop()
            elif used + size > limit:
                raise RuntimeError(
                    f"Offloading {size} bytes beside the {used} that are on the host would exceed "
                    f"remat.host_budget, {limit} bytes. Raise host_budget, or have the script keep "
                    "no gradients of earlier steps."
                )
            else:
                if self.size + size > limit:
                    self._trim()
                pages = self._source.take(size)
                self.size += size
        # Without the lock, since the garbage collector may call this.
        weakref.finalize(array := pages.array(), self._give_back, pages).atexit = False
        return array

    def _give_back(self, pages: _Pages) -> None:
        self._returned.append(pages)

    def _collect(self) -> int:
        """Returns the idle bytes."""
        while self._returned:
            pages = self._returned.popleft()
            self._idle[pages.size].append(pages)
        return sum(size * len(own) for size, own in self._idle.items())

    def _trim(self) -> None:
        self.size -= self._collect()
        for own in self._idle.values():
            while own:
                self._source.give_back(own.pop())


def shape_away(like: torch.Tensor) -> torch.Tensor:
    """Returns what `Pool.empty_like` would, for a tensor that has only a shape."""
    made = torch.empty_like(like, device="cpu")
    _AWAY.add(made.untyped_storage())
    return made


class _Pinned:
    """Anonymous memory that CUDA pins. It is shared, so that a forked data loader copies none."""

    def __init__(self) -> None:
        self._may_pin = True

    def take(self, size: int) -> _Pages:
        try:
            pages = _Pages(mmap.mmap(-1, size), 0, size)
        except OSError as error:
            raise RuntimeError(
                f"Offload cannot take another {size} bytes of host memory: {error.strerror}. Free "
                "some memory, lower remat.host_budget, or give the job a larger total."
            ) from error
        address = ctypes.addressof(pages.array())
        if self._may_pin and not _register(address, size):
            self._may_pin = False
            warnings.warn(
                f"Offload cannot pin another {size} bytes of host memory, and goes on in pageable "
                "memory. The results are the same, but those copies are slower and compute does "
                "not hide them.",
                stacklevel=1,
            )
        if self._may_pin:
            weakref.finalize(pages, _unregister, address, pages.mapping).atexit = False
        return pages

    def give_back(self, pages: _Pages) -> None:
        """They are unpinned and unmapped when they are dropped."""


def _register(address: int, size: int) -> bool:
    if has_failed := int(torch.cuda.cudart().cudaHostRegister(address, size, _PORTABLE)):
        with suppress(RuntimeError):  # CUDA keeps the error until a kernel's check has read it.
            torch.ones(1, device="cuda")
    return not has_failed


def _unregister(address: int, _: mmap.mmap) -> None:
    torch.cuda.cudart().cudaHostUnregister(address)


class _Mapped:
    """A temporary file. Its blocks are reserved first, since a full disk would kill a mapping."""

    def __init__(self) -> None:
        try:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        except OSError as error:
            raise failure(error) from error
        weakref.finalize(self, self._file.close)
        self._offsets: dict[mmap.mmap, int] = {}
        self._rest: _Pages | None = None
        self._holes = defaultdict[int, list[_Pages]](list)

    def take(self, size: int) -> _Pages:
        try:
            holes = self._holes[size]
            holes += [] if holes else [self._next(size)]
            start = self._offsets[holes[-1].mapping] + holes[-1].start
            os.posix_fallocate(self._file.fileno(), start, size)
        except OSError as error:
            raise failure(error) from error
        return holes.pop()

    def give_back(self, pages: _Pages) -> None:
        pages.mapping.madvise(mmap.MADV_REMOVE, pages.start, pages.size)
        self._holes[pages.size].append(pages)

    def _next(self, size: int) -> _Pages:
        if self._rest is None or self._rest.size < size:
            end, length = sum(map(len, self._offsets)), max(size, _EXTENT)
            self._file.truncate(end + length)
            self._rest = _Pages(mmap.mmap(self._file.fileno(), length, offset=end), 0, length)
            self._offsets[self._rest.mapping] = end
        rest = self._rest
        self._rest = _Pages(rest.mapping, rest.start + size, rest.size - size)
        return _Pages(rest.mapping, rest.start, size)
