"""The adapter for the chunked head that TRL's trainers put on a model.

The head is left uncompiled. Its loops run over the number of labels, so a graph of it would serve
one batch. And Dynamo, on failing there, would have traced the whole model in vain once for each
wrapper around it.

On a CPU it also gets shorter tiles. TRL sizes them for its Triton kernel. The torch ops that stand
in for that take a mebibyte for each row, which is more than the rest of most steps.
"""

import importlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any
from unittest import mock

from tightfit_adapters import _torch
from tightfit_adapters._library import Adapter, Library, made_by, pretrained_parts
from tightfit_adapters._scope import BUDGETED
from tightfit_step import replace_attribute

_KERNELS, _SETTING = "trl.kernels.chunked_logprob", "TOKEN_CHUNK_SIZE"
_ROWS = 128
"""Each tile casts the whole weight again, so shorter ones would be slower."""


class Trl(Adapter):
    library = Library(
        "trl",
        "trl.trainer",
        ("1.20", "1.21"),
        (
            "trl.trainer.utils:add_fused_lm_head",
            f"{_KERNELS}:{_SETTING}",
            f"{_KERNELS}:ChunkedLogProbFunction",
        ),
    )

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._parts = pretrained_parts(model)
        function = importlib.import_module(_KERNELS).ChunkedLogProbFunction
        replace_attribute(self, function, "forward", partial(_with_short_tiles, _chooses))
        replace_attribute(self, function, "backward", partial(_with_short_tiles, _has_chosen))

    def before_call(self, arguments: Mapping[str, Any], is_planned: bool) -> None:
        for head in self._heads():  # A trainer may add one at any time.
            vars(head)[_torch.NOT_INLINED] = True
            _torch.skip_frames(self, head, with_callees=False)

    def detach(self) -> None:
        for head in self._heads():
            vars(head).pop(_torch.NOT_INLINED, None)

    def _heads(self) -> Iterator[Any]:
        for part in self._parts:
            yield from made_by("add_fused_lm_head", vars(part).get("forward"))


def _with_short_tiles(is_wanted: Callable[..., bool], method: Any) -> Any:
    """Returns the head's forward or backward, with TRL's setting changed only while it runs."""

    def run(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_wanted(ctx, *args):
            return method(ctx, *args, **kwargs)
        kernels = importlib.import_module(_KERNELS)
        with mock.patch.object(kernels, _SETTING, min(getattr(kernels, _SETTING), _ROWS)):
            return method(ctx, *args, **kwargs)

    return staticmethod(run)


def _chooses(ctx: Any, hidden: Any, *_: object) -> bool:
    ctx.has_short_tiles = is_short = BUDGETED.get() is not None and bool(hidden.is_cpu)
    return is_short


def _has_chosen(ctx: Any, *_: object) -> bool:
    return getattr(ctx, "has_short_tiles", False)
