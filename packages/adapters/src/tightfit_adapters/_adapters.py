"""Attaches to a model the adapters that it needs, and detaches them again."""

import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tightfit_adapters._checkpointing import Checkpointing, give_back
from tightfit_adapters._evaluation import Evaluation, coming_evaluation
from tightfit_adapters._experts import LoopedExperts, MergedWeights
from tightfit_adapters._library import Adapter
from tightfit_adapters._liger import Liger
from tightfit_adapters._peft import Peft
from tightfit_adapters._rows import Longest, longest_batch
from tightfit_adapters._trainers import running_trainer
from tightfit_adapters._transformers import Transformers
from tightfit_adapters._trl import Trl
from tightfit_step import release_patches

KINDS: tuple[type[Adapter], ...] = Transformers, Peft, Checkpointing, Trl, Liger
KINDS += LoopedExperts, MergedWeights


class Coming(NamedTuple):
    """What a trainer's run holds in store."""

    longest: Longest | None
    evaluation: Evaluation | None
    optimizer: object


class Adapters:
    """The adapters of one model.

    They are attached at a call and not before. A model that is being unpickled is still empty, and
    a script may import a library after `apply`.
    """

    def __init__(self, model: object) -> None:
        self._model = model
        self._waiting: list[type[Adapter]] | None = None
        self._attached: list[Adapter] = []
        self._checked: Callable[[], object] = lambda: None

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

    def coming(self, arguments: Mapping[str, Any]) -> Coming | None:
        """Returns what a Trainer that calls with these keywords will do later in its run.

        It returns None once that run has been `checked`.
        """
        shape: tuple[int, ...] = getattr(arguments.get("input_ids"), "shape", ())
        if len(shape) != 2 or (trainer := running_trainer()) is None:
            return None
        if self._checked() is trainer.state:
            return None
        longest = longest_batch(trainer, shape[0]) if shape[1] > 1 else None
        return Coming(longest, coming_evaluation(trainer, self._model), trainer.optimizer)

    def checked(self) -> None:
        """Notes that all that is coming in the running Trainer's run has been checked."""
        self._checked = weakref.ref(running_trainer().state)

    def detach(self) -> None:
        """Leaves the model as it was, and the libraries too unless another model needs them."""
        while self._attached:
            (adapter := self._attached.pop()).detach()
            release_patches(adapter)
        self._waiting = None
        give_back(self._model)  # A model that was saved whole may have come with its stand-ins.
