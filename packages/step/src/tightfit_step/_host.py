"""How much a process may park on the host, if the user does not say."""

import functools
import os
import shutil
import tempfile
from pathlib import Path

import psutil

from tightfit_step._free_memory import cgroup_room


@functools.cache
def host_room(is_card: bool) -> int:
    """Half of what is free, shared among a machine's ranks: of RAM for a card, and else of disk.

    It is rounded down to a power of two, so that a restart mostly finds its plans in the cache.
    """
    if is_card:
        free = min([psutil.virtual_memory().available, *cgroup_room(Path("/"))])
    else:
        free = shutil.disk_usage(tempfile.gettempdir()).free
    share = max(free // 2 // int(os.environ.get("LOCAL_WORLD_SIZE", "1")), 0)
    return 1 << share.bit_length() >> 1
