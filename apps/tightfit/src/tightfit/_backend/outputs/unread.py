"""A transformers model's large outputs are made only once the caller has read one.

The first read makes the call again, and every later call returns that field from the start.
"""

import dataclasses
import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from tightfit import _torch
from tightfit._backend.outputs.again import Again, can_repeat
from tightfit._backend.scope import BUDGETED
from tightfit_remat import BudgetError

_Call = Callable[..., Any]
_AGAIN = "_tightfit_again"
_MOST_WAITING = 2
"""A loop still holds its last result while it makes the next. One that holds more collects them."""
_READING_ALL = "items", "values", "copy", "popitem", "__repr__", "__eq__", "__reduce_ex__"


def deferring_unread(
    whole: _Call, call: _Call, model: torch.nn.Module, compile_call: Callable[[_Call], _Call]
) -> _Call:
    """`whole` is `call` compiled as it is."""
    fields = _Fields(call, compile_call)

    @functools.wraps(whole)
    def choose(*args: Any, **kwargs: Any) -> Any:
        is_own = torch.is_grad_enabled() and not (BUDGETED.get() or _torch.in_backward())
        if is_own and can_repeat(modules := _torch.all_modules(model), (args, kwargs)):
            return fields.run(modules, args, kwargs)
        return whole(*args, **kwargs)

    return choose


class _Fields:
    """Learns which fields one model's caller reads."""

    def __init__(self, call: _Call, compile_call: Callable[[_Call], _Call]) -> None:
        self._read = set[str]()
        self._waiting = weakref.WeakSet[Again]()
        self._step = compile_call(_picking(call, self._read))

    def run(
        self, modules: list[torch.nn.Module], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        again = Again(modules, self._step, args, kwargs)
        kind, items = self._step(*args, **kwargs)
        if kind is None:
            return items
        absent = [key for key, value in items.items() if value is None]
        result = kind(**items | dict.fromkeys(absent, _Absent))
        if absent:
            again.watch(items)
            self._waiting.add(again)
            if len(self._waiting) > _MOST_WAITING:
                self._read.update(absent)
            for key in absent:
                del vars(result)[key]
            vars(result)[_AGAIN] = functools.partial(self._fetch, again)
            result.__class__ = _waiting(kind, tuple(absent))
        return result

    def _fetch(self, again: Again, keys: Collection[str]) -> dict[str, Any]:
        new = set(keys) - self._read
        self._read |= new
        try:
            return again.run(keys)
        except BaseException as error:
            self._read -= new
            again.mend()
            if not isinstance(error, BudgetError):
                self._read |= new
                raise
            message = f"The script reads {', '.join(keys)}, for which there is no room. {error}"
            raise BudgetError(message, error.floor) from None


def _picking(call: _Call, read: Collection[str]) -> _Call:
    def pick(*args: Any, **kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        if not (isinstance(result, Mapping) and dataclasses.is_dataclass(result)):
            return None, result
        (first, value), *rest = result.items()
        kept = {key: None if _is_large(each) and key not in read else each for key, each in rest}
        return type(result), {first: value, **kept}

    return pick


def _is_large(value: Any) -> bool:
    """A vector for each token, or a collection of tensors such as a cache."""
    is_tensor = isinstance(value, torch.Tensor)
    return value.dim() > 2 if is_tensor else not isinstance(value, (int, float))


class _Absent:
    """Holds a key's place in the mapping. As an attribute of the class, it fetches the field."""

    def __init__(self, key: str) -> None:
        self._key = key

    def __get__(self, result: Any, _: object) -> Any:
        return None if result is None else result[self._key]


@functools.cache
def _waiting(kind: Any, absent: tuple[str, ...]) -> type:
    """The subclass that a result has until all its fields are there."""

    def fill(result: Any, wanted: Collection[str]) -> None:
        lacking = [key for key, value in OrderedDict.items(result) if value is _Absent]
        if keys := [key for key in lacking if key in wanted]:
            for key, value in vars(result)[_AGAIN](keys).items():
                result[key] = value
        if keys == lacking:
            vars(result).pop(_AGAIN, None)
            result.__class__ = kind

    def get_item(result: Any, key: Any) -> Any:
        if isinstance(key, slice):
            return tuple(result[each] for each in list(result)[key])
        key = key if isinstance(key, str) else list(result)[key]
        if key not in result:
            raise KeyError(key)
        if key not in OrderedDict.keys(result):  # An older name, which its class still takes.
            return getattr(result, key)
        fill(result, [key])
        return OrderedDict.__getitem__(result, key)

    def reading_all(name: str) -> _Call:
        def method(result: Any, *args: Any) -> Any:
            fill(result, absent)
            return getattr(result, name)(*args)

        return method

    members = {
        "__getitem__": get_item,
        "get": Mapping.get,
        **{name: reading_all(name) for name in _READING_ALL},
        **{key: _Absent(key) for key in absent},
    }
    return type(kind.__name__, (kind,), members)
