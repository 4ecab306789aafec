"""Turns off transformers' cache while a model runs as a chain, unless the caller asks for it.

A block that writes to a cache reads its own index, so each would need a trace of its own.
transformers turns the cache off under checkpointing for a like reason.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from tightfit_adapters._library import is_from


def asks_for_cache(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """True for a call that has `use_cache=True` or is given a cache."""
    return kwargs.get("use_cache") is True or any(map(is_cache, [*args, *kwargs.values()]))


def is_cache(value: object) -> bool:
    return "Cache" in type(value).__name__ and is_from("transformers", value)


@contextmanager
def without_caches(models: Iterable[Any]) -> Iterator[None]:
    """Changes the default of `use_cache` in these pretrained models for a while."""
    configs = {id(x): x for model in models if getattr(x := model.config, "use_cache", False)}
    for config in configs.values():
        config.use_cache = False
    try:
        yield
    finally:
        for config in configs.values():
            config.use_cache = True
