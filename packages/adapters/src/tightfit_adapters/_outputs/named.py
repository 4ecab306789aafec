"""`outputs=`: while training, a call returns only some fields of its result."""

import dataclasses
import functools
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

Fields = Sequence[str | int]
_Call = Callable[..., Any]


def check_fields(fields: Fields) -> None:
    """Raises unless `fields` lists names or positions."""
    is_list = isinstance(fields, Sequence) and not isinstance(fields, str)
    if not (is_list and fields and all(type(x) in (str, int) for x in fields)):
        raise TypeError(
            f"outputs is {reprlib.repr(fields)}, and must list the names or positions of "
            'fields. Pass, for example, outputs=["loss"].'
        )


def returning_only(
    fields: Fields, whole: _Call, call: _Call, model: object, compile_call: Callable[[_Call], _Call]
) -> _Call:
    """Returns `call` compiled with only `fields` for training. Evaluation runs `whole`."""
    partial = compile_call(_picking(tuple(fields), call))

    @functools.wraps(whole)
    def choose(*args: Any, **kwargs: Any) -> Any:
        if not (torch.is_grad_enabled() and getattr(model, "training", True)):
            return whole(*args, **kwargs)
        kind, keys, kept = partial(*args, **kwargs)
        if missing := [field for field in fields if field not in kept]:
            raise ValueError(
                f"outputs names {reprlib.repr(missing[0])}, but the call returned a "
                f"{kind.__name__} with {', '.join(map(repr, keys)) or 'no fields'}. Name one of "
                "its fields, and pass the labels if the model needs them to give a loss."
            )
        return _rebuilt(kind, keys, kept)

    return choose


def _picking(fields: Fields, call: _Call) -> _Call:
    def pick(*args: Any, **kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        items = _items(result)
        return type(result), list(items), {key: items[key] for key in fields if key in items}

    return pick


def _items(result: Any) -> dict[Any, Any]:
    if isinstance(result, Mapping):
        return dict(result.items())
    if dataclasses.is_dataclass(result):
        return {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    if isinstance(result, tuple | list):
        return dict(zip(getattr(result, "_fields", range(len(result))), result, strict=True))
    return {}


def _rebuilt(kind: Any, keys: list[Any], kept: dict[Any, Any]) -> Any:
    """Returns the result again. A mapping lacks the dropped fields, and a sequence has None."""
    if dataclasses.is_dataclass(kind) or hasattr(kind, "_fields"):
        dropped = tuple(key for key in keys if key not in kept)
        result = (_lacking(kind, dropped) if dropped else kind)(**kept)
        for key in dropped:
            vars(result).pop(key, None)
        return result
    if issubclass(kind, Mapping):
        return {key: kept[key] for key in keys if key in kept}
    return kind(kept.get(key) for key in keys)


class _Dropped:
    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, result: object, _: object) -> None:
        if result is not None:
            raise AttributeError(
                f"{self._name!r} is read, but outputs= drops it while training. Add it to outputs, "
                "or leave outputs out."
            )


@functools.cache
def _lacking(kind: Any, dropped: tuple[str, ...]) -> type:
    """Returns a subclass that refuses the dropped fields, but prints and pickles them as None."""
    nones = dict.fromkeys(dropped)
    members: dict[str, Any] = {name: _Dropped(name) for name in dropped}

    def values(result: Any) -> dict[str, Any]:
        names = getattr(kind, "_fields", None) or [f.name for f in dataclasses.fields(kind)]
        return {name: getattr(result, name, None) for name in names}

    def plain(result: Any) -> Any:
        return kind(**values(result)) if isinstance(result, kind) else result

    if dataclasses.is_dataclass(kind):  # Code that walks the fields does not read the dropped ones.
        fields = {f.name: f for f in dataclasses.fields(kind) if f.name not in dropped}
        init = functools.partialmethod(kind.__init__, **nones)  # type: ignore[misc]
        members |= {"__dataclass_fields__": fields, "__init__": init}
    else:
        members["__new__"] = lambda cls, *args, **kept: kind.__new__(
            cls, *args, **(kept and nones | kept)
        )
    members |= {
        "__repr__": lambda result: repr(plain(result)),
        "__eq__": lambda result, other: plain(result) == plain(other),
        "__hash__": kind.__hash__ and (lambda result: hash(plain(result))),
        "__reduce_ex__": lambda result, _: (functools.partial(kind, **values(result)), ()),
    }
    return type(kind.__name__, (kind,), members)
