"""Settles before a call what transformers and TRL would make Dynamo stumble over during it.

TRL's chunked head is left uncompiled. Its loops run over the number of labels, so a graph of it
would serve one batch. And Dynamo, on failing there, would have traced the whole model in vain once
for each wrapper around it.

The hooks that collect hidden states and router logits are installed, which takes a lock.
"""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import torch

from tightfit import _torch
from tightfit._backend.liger import settle_liger


class Breaks:
    def __init__(self, model: object) -> None:
        self._model = model

    def settle(self, arguments: Mapping[str, Any]) -> None:
        if self._pretrained:
            settle_liger()
        for model in self._pretrained:
            for head in _made_by("add_fused_lm_head", vars(model).get("forward")):
                _torch.trace_only_callees(head)
            for wrapper in _made_by("capture_outputs", type(model).forward):
                flags = (f"output_{name}" for name in model.can_record_outputs)
                if any(arguments.get(flag, getattr(model.config, flag, False)) for flag in flags):
                    wrapper.__globals__["maybe_install_capturing_hooks"](model)

    @cached_property
    def _pretrained(self) -> list[Any]:
        modules = self._model.modules() if isinstance(self._model, torch.nn.Module) else ()
        return [module for module in modules if hasattr(type(module), "can_record_outputs")]


def _made_by(maker: str, forward: Any) -> Iterator[Any]:
    """Among a function and those that it wraps."""
    while (function := getattr(forward, "__func__", forward)) is not None:
        if hasattr(function, "__code__") and function.__code__.co_qualname.startswith(maker + "."):
            yield function
        forward = getattr(function, "__wrapped__", None)
