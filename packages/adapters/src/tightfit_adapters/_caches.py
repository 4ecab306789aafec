"""Leaves out transformers' cache for generating, where a call with a loss has not asked for it.

In a chain the cache is never made: a block that writes to one reads its own index, so each would
need a trace of its own. transformers turns the cache off under checkpointing for a like reason.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch

from tightfit_adapters._library import is_from
from tightfit_adapters._transformers import CACHES


class NoCache:
    """Stands for a cache that the call did not ask for. It can be passed on, but not used."""

    def __init__(self, key: str) -> None:
        self._key = key

    def __repr__(self) -> str:
        return "<left out: pass use_cache=True>"

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    def _refuse(self, *_: object) -> NoReturn:
        raise RuntimeError(
            f"The script uses {self._key}, which the call left out to save memory. Pass "
            f'use_cache=True to the call, or name it in outputs=, as in ["loss", "{self._key}"].'
        )

    __getitem__ = __len__ = _refuse


def is_cache(value: object) -> bool:
    return "Cache" in type(value).__name__ and is_from("transformers", value)


def keeps_cache(model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """True if this call of a model makes a cache or fills one, and must do so in a chain too."""
    if kwargs.get("use_cache") is True or any(map(is_cache, [*args, *kwargs.values()])):
        return True
    may_hide_positions = len(args) > 1 and args[1] is None  # The mask is the second argument.
    is_needed = _makes_one_unasked(model, kwargs)
    return is_needed and (may_hide_positions or not _may_leave_out(model, kwargs))


@contextmanager
def without_caches(models: Iterable[Any]) -> Iterator[None]:
    """Has these pretrained models return a `NoCache` in place of one that was not asked for."""
    earlier = {x: vars(x).get("forward") for x in models if getattr(x.config, "use_cache", False)}
    for model in earlier:
        forward = functools.partial(_without_cache, model, model.forward)
        vars(model)["forward"] = functools.update_wrapper(forward, model.forward, (), ())
    try:
        yield
    finally:
        for model, own in earlier.items():
            del vars(model)["forward"]
            if own is not None:
                vars(model)["forward"] = own


def _without_cache(model: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not _makes_one_unasked(model, kwargs) or keeps_cache(model, args, kwargs):
        return forward(*args, **kwargs)
    result = forward(*args, **kwargs | _as_one_document(args, kwargs) | {"use_cache": False})
    fields = dataclasses.fields(result) if dataclasses.is_dataclass(result) else ()
    absent = {each.name: NoCache(each.name) for each in fields if each.name in CACHES}
    return type(result)(**dict(result) | absent) if absent else result


def _as_one_document(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Returns a mask that hides nothing, for a call that gives positions and no mask.

    transformers splits a row where its positions restart only if it has neither cache nor mask.
    """
    if (
        kwargs.get("position_ids") is None
        or [*args[1:], kwargs.get("attention_mask")][0] is not None
    ):
        return {}
    given = *args, kwargs.get("input_ids"), kwargs.get("inputs_embeds")
    rows = next(each for each in given if each is not None)
    return {"attention_mask": torch.ones(rows.shape[:2], dtype=torch.long, device=rows.device)}


def _makes_one_unasked(model: Any, kwargs: Mapping[str, Any]) -> bool:
    if not getattr(getattr(model, "config", None), "use_cache", False):
        return False
    parts = (model, *model.children()) if model.training else ()
    is_on = any(getattr(each, "gradient_checkpointing", False) for each in parts)
    return kwargs.get("use_cache") is None and not (is_on and torch.is_grad_enabled())


def _may_leave_out(model: Any, kwargs: Mapping[str, Any]) -> bool:
    """False for a tuple, whose items would move up, and for what may be decoding by hand."""
    is_tuple = (kwargs.get("return_dict"), getattr(model.config, "return_dict", None))
    return False not in is_tuple and (torch.is_grad_enabled() or kwargs.get("labels") is not None)
