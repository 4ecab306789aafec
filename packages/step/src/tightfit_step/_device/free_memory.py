"""What a device has free, less a margin: the base of `budget: auto`."""

from pathlib import Path

import psutil
import torch

from tightfit_step._device.allocator import Allocator

_MARGIN = 0.1
"""The share left for part-used pages, and for memory that libraries allocate themselves."""
_LIBRARIES = 2**30
"""On a card the margin is at least this. Kernels that are loaded later, cuDNN's handles and NCCL's
buffers lie outside torch's allocator, and do not shrink with the card."""
_LARGEST_MARGIN = 0.25
"""A nearly full card still gives most of what is left to the step."""

_CGROUP_FILES = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("", "memory.high", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def usable_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        free = min([psutil.virtual_memory().available, *cgroup_room(Path("/"))])
        return int(free * (1 - _MARGIN))
    module = torch.get_device_module(device)
    free, total = module.mem_get_info(device)
    reserved = module.memory_reserved(device)
    # The free parts of a fixed segment that is in use cannot be given back, or joined to others.
    stranded = module.memory_stats(device).get("inactive_split_bytes.all.current", 0)
    fragmentation = 1.0
    if device.type == "cuda":
        fragmentation = Allocator.current().fragmentation
        if torch.cuda.get_allocator_backend() == "native":
            allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
            free = min(free, allowed - reserved)
    free += reserved - module.memory_allocated(device) - stranded
    margin = max(_MARGIN * free, min(_LIBRARIES, _LARGEST_MARGIN * free))
    return int(min(free - margin, free / fragmentation))


def card_size(card: torch.device) -> int:
    """Returns the most that torch's allocator can reserve, beside what libraries load later."""
    free, total = torch.cuda.mem_get_info(card)
    size: int = free + torch.cuda.memory_reserved(card)
    size -= for_libraries(size)
    return min(size, int(total * torch.cuda.get_per_process_memory_fraction(card)))


def for_libraries(size: int) -> int:
    """Returns what a total leaves for CUDA's libraries on a card of this size."""
    return int(min(_LIBRARIES // 2, _MARGIN / 2 * size))


def cgroup_room(root: Path) -> list[int]:
    """Returns the room under each cgroup limit. File cache that can be dropped counts as free."""
    rooms = []
    membership = _read(root / "proc/self/cgroup")
    for _, controllers, group in (line.split(":", 2) for line in membership.splitlines()):
        for controller, limit_file, usage_file, droppable in _CGROUP_FILES:
            if controller not in controllers.split(","):
                continue
            own = Path(group.lstrip("/"))
            for folder in (root / "sys/fs/cgroup" / controller / g for g in (own, *own.parents)):
                limit, usage = _read(folder / limit_file), _read(folder / usage_file)
                if limit.isdigit() and usage.isdigit():
                    stats = dict(
                        line.split() for line in _read(folder / "memory.stat").splitlines()
                    )
                    rooms.append(int(limit) - int(usage) + int(stats.get(droppable, 0)))
    return rooms


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
