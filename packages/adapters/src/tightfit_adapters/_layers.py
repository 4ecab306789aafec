"""Finds the list of equal layers in a Hugging Face model, and shortens it for a while."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from tightfit_remat import Stack

_POSITION = re.compile(r"(idx|index|id|number)$")
"""The attributes by which a layer knows its place."""


def stack_of(model: nn.Module) -> Stack | None:
    """Returns the model's one list of layers, if they repeat often enough to save tracing time."""
    if len(found := _lists(model)) != 1:
        return None
    ((parent, name),) = found
    layers = getattr(parent, name)
    kinds = getattr(_config(model), "layer_types", None) or [None] * len(layers)
    forms = list(zip(kinds, map(_form, layers), strict=False))
    for period in range(1, len(layers)):
        if forms == forms[:period] * (len(layers) // period) and not len(layers) % period:
            stack = Stack(name, len(layers), period)
            return stack if stack.traced < stack.layers else None
    return None


@contextmanager
def shortened(model: nn.Module, stack: Stack) -> Iterator[None]:
    """Leaves the model only as many layers as the stack needs traced."""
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
    """Returns all that could make a layer's graph differ from another's."""
    settings = [
        (type(module), key, value != 0 if isinstance(value, float) else value)
        for module in layer.modules()
        for key, value in vars(module).items()
        if isinstance(value, int | float | str | None) and not _POSITION.search(key)
    ]
    tensors = [*layer.parameters(), *layer.buffers()]
    return settings, [(each.shape, each.dtype, each.requires_grad) for each in tensors]
