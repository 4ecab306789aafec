"""A transformers model's result, whose logits are made only if the script reads them.

Once it has read them before backward, every later call returns them from the start.
"""

import dataclasses
import functools
import sys
import traceback
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from tightfit_adapters import _torch
from tightfit_adapters._caches import NoCache
from tightfit_adapters._outputs.late import Late, no_room_for
from tightfit_adapters._outputs.marks import IS_EXPECTED, MarkedError
from tightfit_adapters._scope import BUDGETED
from tightfit_adapters._trainers import (
    evaluating_trainer,
    has_own_loss,
    is_prediction_step,
    wants_only_loss,
)
from tightfit_adapters._transformers import CACHES
from tightfit_graph import unread
from tightfit_remat import BudgetError
from tightfit_step import around_finishing, running_ddp, runs_collectives

_Call = Callable[..., Any]
_MAKE = "_tightfit_make"
_MOST_WAITING = 2
"""A loop holds its last result while it makes the next. With more alive, it collects results."""
_READING_ALL = "values", "copy", "popitem", "__repr__", "__eq__", "__reduce_ex__"


def deferring_unread(
    whole: _Call, call: _Call, model: Any, compile_call: Callable[[_Call], _Call], in_training: bool
) -> _Call:
    """Returns a step whose result makes its wide fields when read. `whole` leaves nothing out.

    That holds for calls without gradients, and if `in_training` for the others too.
    """
    training, evaluation = _Fields(call, compile_call), _Fields(call, compile_call)

    @functools.wraps(whole)
    def choose(*args: Any, **kwargs: Any) -> Any:
        # A checkpoint or an outer step cannot follow if a read changes the graph.
        if BUDGETED.get() or _torch.in_backward() or _torch.packs_saved_tensors():
            return whole(*args, **kwargs)
        # A late field must need no collective, since one rank may read it alone.
        is_local = not runs_collectives([model])
        if torch.is_grad_enabled():
            return (training.run if in_training and is_local else whole)(*args, **kwargs)
        return (evaluation.run if _may_evaluate_without(is_local) else whole)(*args, **kwargs)

    return choose


def _may_evaluate_without(is_local: bool) -> bool:
    """True if a call without gradients may leave fields out. Trainer says if it will read them."""
    if (frame := evaluating_trainer()) is None:
        return is_local
    return wants_only_loss(frame) and (is_local or not has_own_loss(frame))


class _Fields:
    """Learns which fields one model's caller reads."""

    def __init__(self, call: _Call, compile_call: Callable[[_Call], _Call]) -> None:
        self._read, self._has_run = set[str](), False
        self._waiting = weakref.WeakSet[Late]()
        self._refusal: BudgetError | None = None
        """Set if a step that keeps what the unread fields need did not fit."""
        self._keeping = compile_call(_picking(call, self._read, keeps=True))
        self._bare = compile_call(_picking(call, self._read, keeps=False))

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        kind, items = self._call(args, kwargs)
        if kind is None:
            return items
        items |= {key: NoCache(key) for key in CACHES if items.get(key, False) is None}
        absent = {key: each for key, each in items.items() if isinstance(each, Late | None)}
        result = kind(**items | dict.fromkeys(absent, _Absent))
        if absent:
            self._waiting.update(list(filter(None, absent.values()))[:1])
            if len(self._waiting) > _MOST_WAITING:
                self._read.update(absent)
            for key in absent:
                del vars(result)[key]
            vars(result)[_MAKE] = functools.partial(self._make, absent)
            result.__class__ = _waiting(kind, tuple(absent))
            if (ddp := running_ddp()) is not None:
                around_finishing(ddp, _without_late_fields)
        return result

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._refusal:
            return self._bare(*args, **kwargs)
        token = IS_EXPECTED.set(lambda key: not self._has_run and _is_named_by_a_caller(key))
        try:
            made, self._has_run = self._keeping(*args, **kwargs), True
            return made
        except MarkedError as error:
            refusal = BudgetError(*dataclasses.astuple(error))
        finally:
            IS_EXPECTED.reset(token)
        made, self._refusal = self._bare(*args, **kwargs), refusal
        return made

    def _make(self, absent: Mapping[str, Late | None], key: str) -> Any:
        if (late := absent[key]) is None:
            assert self._refusal
            raise dataclasses.replace(self._refusal, causes=(no_room_for(key),))
        made = late.make()
        if not late.backward.has_begun:
            self._read.add(key)
        return made


def _without_late_fields(finish: _Call, result: Any) -> Any:
    """Hides them from DDP's search for unused parameters, which finds theirs behind the loss."""
    if _MAKE not in getattr(result, "__dict__", ()):
        return finish(result)
    present = {key: each for key, each in OrderedDict.items(result) if each is not _Absent}
    for key, each in finish(present).items():
        result[key] = each
    return result


def _is_named_by_a_caller(key: str) -> bool:
    codes = (frame.f_code for frame, _ in traceback.walk_stack(None))
    return any(key in code.co_names or key in code.co_consts for code in codes)


def _picking(call: _Call, read: Collection[str], keeps: bool) -> _Call:
    """Returns `call` giving its result's class and items, with None for what is dropped."""

    def pick(*args: Any, **kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        if not (isinstance(result, Mapping) and dataclasses.is_dataclass(result)):
            return None, result
        items = dict(result.items())
        if not (torch.is_grad_enabled() or "loss" in items):  # It may be decoding by hand.
            return None, result
        for key, each in list(items.items())[1:]:
            if key in CACHES:
                is_given = any(type(x) is type(each) for x in (*args, *kwargs.values()))
                items[key] = each if is_given or kwargs.get("use_cache") else None
            elif key not in read and isinstance(each, torch.Tensor) and each.dim() > 2:
                items[key] = unread(each, key) if keeps else None
            elif not keeps and isinstance(each, tuple):
                items[key] = None
        return type(result), items

    return pick


class _Absent:
    """Holds a key's place in the mapping. As an attribute of the class, it fetches the field."""

    def __init__(self, key: str) -> None:
        self._key = key

    def __get__(self, result: Any, _: object) -> Any:
        return None if result is None else result[self._key]


@functools.cache
def _waiting(kind: Any, absent: tuple[str, ...]) -> type:
    """Returns the subclass that a result has until all its fields are there."""

    def fill(result: Any, wanted: Collection[str]) -> None:
        lacking = [key for key, value in OrderedDict.items(result) if value is _Absent]
        for key in (keys := [key for key in lacking if key in wanted]):
            result[key] = vars(result)[_MAKE](key)
        if keys == lacking:
            vars(result).pop(_MAKE, None)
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

    def items(result: Any) -> Any:
        if is_prediction_step(caller := sys._getframe(1)) and wants_only_loss(caller):
            return [pair for pair in OrderedDict.items(result) if pair[1] is not _Absent]
        return reading_all("items")(result)

    members = {
        "__getitem__": get_item,
        "items": items,
        "get": Mapping.get,
        **{name: reading_all(name) for name in _READING_ALL},
        **{key: _Absent(key) for key in absent},
    }
    return type(kind.__name__, (kind,), members)
