"""Leaves TRL's chunked head uncompiled, so that its memory is measured like any such code's.

Its loops run over the number of labels, so a graph of it would serve one batch. And Dynamo, on
failing there, would have traced the whole model in vain once for each wrapper around it.
"""

from functools import cached_property
from typing import Any

import torch

from tightfit import _torch

_MAKER = "add_fused_lm_head."


class FusedHead:
    """A trainer puts it in place of `forward`, and accelerate may then wrap that."""

    def __init__(self, model: object) -> None:
        self._model = model

    def leave_uncompiled(self) -> None:
        for attributes in self._holders:
            forward = attributes.get("forward")
            while (function := getattr(forward, "__func__", forward)) is not None:
                if hasattr(function, "__code__") and _MAKER in function.__code__.co_qualname:
                    _torch.trace_only_callees(function)
                forward = getattr(function, "__wrapped__", None)

    @cached_property
    def _holders(self) -> list[dict[str, Any]]:
        modules = self._model.modules() if isinstance(self._model, torch.nn.Module) else ()
        return [vars(each) for each in modules if hasattr(type(each), "get_output_embeddings")]
