"""Changes to torch and other libraries that last only while somebody uses them.

Every lasting process-wide hook or replaced attribute is installed here, once for all its users,
and is undone when the last of them is released. Users are held weakly.
"""

import inspect
import threading
import weakref
from collections.abc import Callable, Hashable
from functools import partial
from types import FrameType
from typing import Any

import torch

from tightfit_step import _torch

Undo = Callable[[], object]
DataListener = Callable[[torch.Tensor, torch.Tensor, bool, FrameType], None]
"""Takes a tensor, what its `.data` returns or is set to, whether it is set, and the caller."""

_INSTALLED: dict[Hashable, tuple[Undo, weakref.WeakSet[Any]]] = {}
_LOCK = threading.RLock()
_data_listeners: tuple[DataListener, ...] = ()


def install_patch(
    key: Hashable, user: object, install: Callable[[], Undo], *, at_any_time: bool = False
) -> None:
    """Calls `install`, unless the patch of this key is in place. `install` returns its undo.

    If the undo is safe `at_any_time`, it also runs when the last user is collected. Removing a
    hook is not, since torch may be in the middle of calling its hooks.
    """
    with _LOCK:
        _, users = _INSTALLED.get(key) or (None, weakref.WeakSet())
        if at_any_time and user not in users:
            weakref.finalize(user, _undo_if_unused, key).atexit = False
        users.add(user)
        if key not in _INSTALLED:
            _INSTALLED[key] = install(), users


def users_of(key: Hashable) -> list[Any]:
    """Returns the living users of a patch."""
    return list(patch[1]) if (patch := _INSTALLED.get(key)) else []


def release_patches(user: object) -> None:
    """Ends a user's need of its patches, and undoes all those that now have no living user."""
    with _LOCK:
        for key, (_, users) in reversed(list(_INSTALLED.items())):
            users.discard(user)
            _undo_if_unused(key)


def _undo_if_unused(key: Hashable) -> None:
    with _LOCK:
        if not users_of(key) and (patch := _INSTALLED.pop(key, None)):
            patch[0]()


def replace_attribute(
    user: object, target: object, name: str, replace: Callable[[Any], object]
) -> None:
    """Puts `replace(original)` in the place of an attribute of a class or a module."""

    def install() -> Undo:
        original, is_own = inspect.getattr_static(target, name), name in vars(target)
        setattr(target, name, ours := replace(original))

        def undo() -> None:
            if vars(target).get(name) is ours:  # Or somebody has patched it since, and calls ours.
                setattr(target, name, original) if is_own else delattr(target, name)

        return undo

    install_patch((target, name), user, install, at_any_time=True)


def watch_data(user: object, listener: DataListener) -> None:
    """Shows the listener each `tensor.data` and `tensor.data = new` that runs uncompiled."""

    def install() -> Undo:
        global _data_listeners
        _data_listeners += (listener,)
        return undo

    def undo() -> None:
        global _data_listeners
        _data_listeners = tuple(each for each in _data_listeners if each is not listener)

    watched = partial(_torch.watched_data, lambda: _data_listeners)
    replace_attribute(user, torch.Tensor, "data", watched)
    install_patch(listener, user, install, at_any_time=True)
