"""Tells the objects of transformers and peft by their classes, without importing either."""

from collections.abc import Mapping
from typing import Any

CACHES = "cache", "past_key_values", "cache_params"


def is_from(library: str, value: object) -> bool:
    return any(kind.__module__.partition(".")[0] == library for kind in type(value).__mro__)


def is_pretrained(model: object) -> bool:
    return is_from("transformers", model) or is_from("peft", model)


def has_cache(arguments: Mapping[str, Any]) -> bool:
    return any(is_from("transformers", arguments[name]) for name in CACHES if name in arguments)
