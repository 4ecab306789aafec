"""The process's offload space for each kind of device, and the speed of copying to it."""

import functools
import weakref

import torch

from tightfit_graph import _torch
from tightfit_graph._offload.file import File
from tightfit_graph._offload.pinned import Pinned
from tightfit_graph._offload.pool import Pool
from tightfit_graph._problem import Link

Memory = File | Pinned
"""An offload space. Copies run in order, so a freed address can be reused at once."""

_ROUNDS = 3
"""How many times the link is timed. The best time counts."""

_MEMORIES = weakref.WeakValueDictionary[str, Memory]()
"""The offload space by device type. A file is closed as soon as nothing is parked in it."""
_KEPT: set[Memory] = set()
"""Strong references to the spaces in pinned memory, which is slow to allocate again."""
_POOLS = weakref.WeakValueDictionary[str, Pool]()


def pool_of(device: torch.device) -> Pool:
    """Returns the process's pool of memory off that kind of device. Its tensors keep it alive."""
    if (pool := _POOLS.get(device.type)) is None:
        pool = _POOLS[device.type] = Pool(is_card=device.type != "cpu")
    return pool


def memory_of(device: torch.device) -> Memory:
    if (memory := _MEMORIES.get(device.type)) is None:
        memory = File() if device.type == "cpu" else Pinned(pool_of(device))
        _MEMORIES[device.type] = memory
    if device.type != "cpu":
        _KEPT.add(memory)
    return memory


def release_host() -> int:
    """Gives the activations' pinned memory back to the pool, once nothing is parked in it.

    Returns the bytes that stay until then.
    """
    _KEPT.clear()
    return sum(each.size for each in _MEMORIES.values() if isinstance(each, Pinned))


def link_to_host(device: torch.device, limit: int) -> Link:
    """Returns the device's `Link`, timed on first use. The process may park up to `limit` bytes."""
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"Offload knows no host memory for {device}. Use a CPU or a CUDA card.")
    memory = _MEMORIES.get(device.type)
    return Link(_speed(device), limit, memory.space.used if memory else 0)


@functools.cache
def _speed(device: torch.device) -> float:
    kind = File if device.type == "cpu" else Pinned
    with _torch.outside_tracing():
        return max(kind.speed(device) for _ in range(_ROUNDS))
