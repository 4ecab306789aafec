"""Attaches to a model the adapters that it needs, and detaches them again."""

import sys
from collections.abc import Mapping
from typing import Any

from tightfit_adapters._checkpointing import Checkpointing, give_back
from tightfit_adapters._library import Adapter
from tightfit_adapters._liger import Liger
from tightfit_adapters._peft import Peft
from tightfit_adapters._rows import Longest, longest_batch
from tightfit_adapters._trainers import running_trainer
from tightfit_adapters._transformers import Transformers
from tightfit_adapters._trl import Trl
from tightfit_step import release_patches

KINDS: tuple[type[Adapter], ...] = Transformers, Peft, Checkpointing, Trl, Liger


class Adapters:
    """The adapters of one model.

    They are attached at a call and not before. A model that is being unpickled is still empty, and
    a script may import a library after `apply`.
    """

    def __init__(self, model: object) -> None:
        self._model = model
        self._waiting: list[type[Adapter]] | None = None
        self._attached: list[Adapter] = []

    def before_call(self, arguments: Mapping[str, Any], is_planned: bool) -> None:
        """Readies the model for a call with these keywords, which `is_planned` under a budget."""
        if self._waiting is None:
            self._waiting = [kind for kind in KINDS if kind.matches(self._model)]
        for kind in tuple(self._waiting):
            if not kind.library or kind.library.module in sys.modules:
                if not kind.library or kind.library.is_usable():
                    self._attached.append(kind(self._model))
                self._waiting.remove(kind)
        for adapter in self._attached:
            adapter.before_call(arguments, is_planned)

    def longest_batch(self, arguments: Mapping[str, Any]) -> Longest | None:
        """Returns how long `input_ids` will get, if a Trainer calls with these keywords."""
        shape: tuple[int, ...] = getattr(arguments.get("input_ids"), "shape", ())
        if len(shape) != 2 or shape[1] < 2 or (trainer := running_trainer()) is None:
            return None
        return longest_batch(trainer, shape[0])

    def detach(self) -> None:
        """Leaves the model as it was, and the libraries too unless another model needs them."""
        while self._attached:
            (adapter := self._attached.pop()).detach()
            release_patches(adapter)
        self._waiting = None
        give_back(self._model)  # A model that was saved whole may have come with its stand-ins.
