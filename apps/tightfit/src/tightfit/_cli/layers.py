"""Finds the list of equal layers in a Hugging Face model, and shortens it for a while."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from tightfit._planning.deepen import TRACED, Stack

_POSITION = re.compile(r"(idx|index|id|number)$")
"""The attributes by which a layer knows its place."""


def stack_of(model: nn.Module) -> Stack | None:
    """None unless it has one list of layers, which repeat often enough to save time."""
    if len(found := _lists(model)) != 1:
        return None
    ((parent, name),) = found
    layers = getattr(parent, name)
    kinds = getattr(_config(model), "layer_types", None) or [None] * len(layers)
    forms = list(zip(kinds, map(_form, layers), strict=False))
    for period in range(1, len(layers) // (TRACED + 1) + 1):
        if forms == forms[:period] * (len(layers) // period) and not len(layers) % period:
            return Stack(name, len(layers), period)
    return None


@contextmanager
def shortened(model: nn.Module, stack: Stack) -> Iterator[None]:
    ((parent, name),) = _lists(model)
    layers = getattr(parent, name)
    setattr(parent, name, layers[: stack.traced])
    try:
        yield
    finally:
        setattr(parent, name, layers)


def _config(model: nn.Module) -> object:
    return model.config.get_text_config()  # type: ignore[operator, union-attr]


def _lists(model: nn.Module) -> list[tuple[nn.Module, str]]:
    count = getattr(_config(model), "num_hidden_layers", None)
    return [
        (parent, name)
        for parent in model.modules()
        for name, child in parent.named_children()
        if isinstance(child, nn.ModuleList) and len(child) == count
    ]


def _form(layer: nn.Module) -> object:
    """All that could make its graph differ from another layer's."""
    settings = [
        (type(module), key, value != 0 if isinstance(value, float) else value)
        for module in layer.modules()
        for key, value in vars(module).items()
        if isinstance(value, int | float | str | None) and not _POSITION.search(key)
    ]
    tensors = [*layer.parameters(), *layer.buffers()]
    return settings, [(each.shape, each.dtype, each.requires_grad) for each in tensors]
