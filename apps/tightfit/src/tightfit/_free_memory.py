"""`budget: auto`: what the device has free, less a margin and the user's reserve."""

from pathlib import Path

import psutil
import torch

MARGIN = 0.1
"""The share left for fragmentation and for memory that libraries allocate themselves."""

_CGROUP_FILES = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def auto_budget(device: str, reserve: int) -> int:
    if device == "cpu":
        free = min([psutil.virtual_memory().available, *cgroup_room(Path("/"))])
    else:
        module = torch.get_device_module(device)
        free = module.mem_get_info()[0] + module.memory_reserved() - module.memory_allocated()
    return max(int(free * (1 - MARGIN)) - reserve, 0)


def cgroup_room(root: Path) -> list[int]:
    """The room under each limit on this process. File cache that can be dropped counts as free."""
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
