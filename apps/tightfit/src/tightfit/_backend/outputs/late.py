"""Makes a field that a call left out, from the values that were kept for it."""

import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from tightfit import _torch
from tightfit._backend.features import guard
from tightfit._backend.outputs.kept import Kept
from tightfit._backend.outputs.tail import Tail
from tightfit_remat import BudgetError
from tightfit_step import Ledger, spell_size


@dataclass(frozen=True)
class Field:
    """Its positions are in the compiled graph's outputs followed by its inputs."""

    name: str
    tail: Tail
    sources: list[int]
    exposed: set[int]
    """Those of the sources that the script can change."""
    dependents: list[int]
    """What the graph computes from the field, such as the loss."""


@dataclass
class _Backward:
    """What has become of a call's autograd graph, which holds this and must not hold a `Late`."""

    has_begun: bool = False
    has_freed: bool = False

    def begin(self, _: object) -> None:
        self.has_begun, self.has_freed = True, not _torch.keeps_graph()


def _refuse_second_backward(_: object) -> NoReturn:
    raise RuntimeError(
        "Trying to backward through the graph a second time: this field was read after its "
        "call's backward. Pass retain_graph=True to the first backward."
    )


class Late:
    """One field of one call, with what it is made from."""

    def __init__(self, field: Field, values: Sequence[Any], ledger: Ledger) -> None:
        self._field, self._ledger = field, ledger
        self._sources = [
            Kept(values[i]) if i in field.exposed else values[i] for i in field.sources
        ]
        self._dependents = [values[i] for i in field.dependents]
        self._growth = field.tail.growth([values[i] for i in field.sources])
        self._casts = {
            kind: (torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in ("cpu", "cuda")
        }
        self.backward = _Backward()
        if made := [each for each in values if getattr(each, "grad_fn", None)]:
            _torch.before_backward_of(made[0], self.backward.begin)
        self._count([values[i] for i in field.sources if i not in field.exposed])

    @_torch.untraced
    def make(self) -> torch.Tensor:
        self._check_room()
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))  # It turns gradients on too.
            for kind, (dtype, is_on) in self._casts.items():
                stack.enter_context(torch.autocast(kind, dtype, is_on))
            if self.backward.has_freed:  # Eager would by now hold nothing for its gradient.
                saving = torch.autograd.graph.saved_tensors_hooks
                stack.enter_context(saving(lambda _: None, _refuse_second_backward))
            sources = [each.value() if isinstance(each, Kept) else each for each in self._sources]
            if any(each is None for each in sources):
                raise RuntimeError(
                    f"The script reads {self._field.name}, which the call left out to save memory. "
                    "But a weight or tensor that it is made from has since been changed in place, "
                    f"and there is no copy from before. Read it before the change. {self._remedy}"
                )
            made: torch.Tensor = self._field.tail.run(*sources)
        guard((made, each) for each in self._dependents)
        self._count(made)
        return made

    @property
    def _remedy(self) -> str:
        return f'Or have the call return it, with outputs=["loss", "{self._field.name}"].'

    def _check_room(self) -> None:
        if (budget := self._ledger.bytes) is None:  # It depends on what the step needs.
            return
        name, tail, step = self._field.name, self._field.tail, self._ledger.latest
        size, made = int(tail.bytes * self._growth), int(tail.made * self._growth)
        if self.backward.has_begun:
            least, most = size, sum(graph.left for graph in step.calls) + made
        else:  # The next steps will return it, with room for its gradient.
            held = sum(graph.plan.held for graph in step.calls)
            least, most = 2 * size, max(held + made, step.peak + size)
        if least > budget:
            raise BudgetError(
                f"The script reads {name}, for which there is no room. That takes at least "
                f"{spell_size(least)}, and the step has {spell_size(budget)}. Allow it more, or "
                "lower the batch size.",
                least,
            )
        if most > budget:
            warnings.warn(
                f"The script reads {name}, which this step's plan left out. So it may hold "
                f"{spell_size(most)}, where it has {spell_size(budget)}. Allow it more. "
                + self._remedy,
                stacklevel=1,
            )

    def _count(self, held: object) -> None:
        """The script may still hold it during the next step."""
        if (job := self._ledger.job).is_whole_device:
            job.beside.note_passing(held)
