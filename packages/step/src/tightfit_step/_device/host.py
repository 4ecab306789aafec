"""How much a process may offload to the host, if the user does not say."""

import functools
import os
import shutil
import tempfile
from pathlib import Path

import psutil

from tightfit_step._device.free_memory import cgroup_room


@functools.cache
def host_room(is_card: bool) -> int:
    """Returns this rank's share of half the free RAM, for a card, or else of half the free disk.

    It is rounded down to a power of two, so that a restart mostly finds its plans in the cache.
    """
    if is_card:
        free = min([psutil.virtual_memory().available, *cgroup_room(Path("/"))])
    else:
        free = shutil.disk_usage(tempfile.gettempdir()).free
    share = max(free // 2 // int(os.environ.get("LOCAL_WORLD_SIZE", "1")), 0)
    return 1 << share.bit_length() >> 1
