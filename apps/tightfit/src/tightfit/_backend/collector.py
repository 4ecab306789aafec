"""Keeps Python's collector from walking the whole heap while a step is compiled."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_NEVER = 2**30


@contextmanager
def no_full_collections() -> Iterator[None]:
    """Turns off collections of the oldest generation. Young garbage is still collected.

    Graphs are many objects that all live on, so a full collection takes a second and finds little.
    """
    thresholds = gc.get_threshold()
    gc.set_threshold(*thresholds[:2], _NEVER)
    try:
        yield
    finally:
        if thresholds[2] != _NEVER:  # Or it is for an outer call, or another thread, to restore.
            gc.set_threshold(*thresholds)
