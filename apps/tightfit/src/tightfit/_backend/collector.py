"""Keeps Python's collector from walking the whole heap while a step is compiled."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_NEVER = 2**30


@contextmanager
def no_full_collections() -> Iterator[None]:
    """Graphs are many objects that all live on, so each such walk takes a second and finds little.

    Young garbage is collected as ever.
    """
    thresholds = gc.get_threshold()
    gc.set_threshold(*thresholds[:2], _NEVER)
    try:
        yield
    finally:
        if thresholds[2] != _NEVER:  # Or it is for an outer call, or another thread, to restore.
            gc.set_threshold(*thresholds)
