"""Replaces attributes of torch for as long as somebody needs that."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

_IN_PLACE = weakref.WeakValueDictionary[tuple[object, str], "Patch"]()


class Patch:
    """One replaced attribute. The original comes back when nobody holds this object any more."""

    def __init__(self, target: object, name: str, replace: Callable[[Any], object]) -> None:
        original = inspect.getattr_static(target, name)
        if name in vars(target):
            weakref.finalize(self, setattr, target, name, original)
        else:
            weakref.finalize(self, delattr, target, name)
        setattr(target, name, replace(original))


def patched(target: object, name: str, replace: Callable[[Any], object]) -> Patch:
    """The patch that puts `replace(original)` in the attribute's place. Its users share it."""
    patch = _IN_PLACE[target, name] = _IN_PLACE.get((target, name)) or Patch(target, name, replace)
    return patch
