"""Makes a field that a call left out, from the values that were kept for it."""

import warnings
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch

from tightfit_adapters import _torch
from tightfit_adapters._outputs.features import guard
from tightfit_adapters._outputs.kept import Kept
from tightfit_graph import LateField
from tightfit_remat import BudgetError, format_size
from tightfit_step import Tracker


@dataclass
class _Backward:
    """The state of a call's backward. Its autograd graph holds this, and must not hold a `Late`."""

    has_begun: bool = False
    has_freed: bool = False

    def begin(self, _: object) -> None:
        self.has_begun, self.has_freed = True, not _torch.keeps_graph()


def _refuse_second_backward(_: object) -> NoReturn:
    raise RuntimeError(
        "Trying to backward through the graph a second time: this field was read after its "
        "call's backward. Pass retain_graph=True to the first backward."
    )


def _copy_out(weights: list[weakref.ref[Kept]], *_: object) -> None:
    for kept in filter(None, (each() for each in weights)):
        kept.copy_out()


def no_room_for(name: str) -> str:
    return f"The script reads {name}, for which there is no room. The step fits without it."


class Late:
    """One field of one call, with what it is made from."""

    def __init__(self, field: LateField, values: Sequence[Any], tracker: Tracker) -> None:
        self._field, self._tracker = field, tracker
        self._sources = [
            Kept(values[i], tracker) if i in field.exposed else values[i] for i in field.sources
        ]
        self.dependents = [values[i] for i in field.dependents]
        """The results that were computed from the field, past its gradient."""
        self._growth = field.tail.growth([values[i] for i in field.sources])
        self._casts = {
            kind: (torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in ("cpu", "cuda")
        }
        self._room = None if torch.is_grad_enabled() else tracker.room
        """The room of a call without gradients. None for a training step."""
        self.backward = _Backward()
        if made := [each for each in values if getattr(each, "grad_fn", None)]:
            made[0].grad_fn.register_prehook(self.backward.begin)
        self._hooks = list[Callable[[torch.Tensor], object]]()
        self.requires_grad = bool(made)
        gathered = [x for x in self._sources if isinstance(x, Kept) and x.is_gathered]
        spare = partial(_copy_out, list(map(weakref.ref, gathered)))
        if gathered and made:  # FSDP2 empties the weight in backward, or at once if there is none.
            made[0].grad_fn.register_prehook(spare)
        else:
            spare()
        self._tracker.note_held([values[i] for i in field.sources if i not in field.exposed])
        self._held = sum(values[field.sources[i]].nbytes for i in field.tail.rows)
        """The activations that the field is made from, which the call's room does not count."""

    def register_hook(self, hook: Callable[[torch.Tensor], object]) -> None:
        """Has the field hooked like a tensor, once it is made."""
        self._hooks.append(hook)

    @_torch.untraced
    def make(self) -> torch.Tensor:
        self._check_room()
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))  # It turns gradients on too.
            stack.enter_context(torch.set_grad_enabled(self._room is None))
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
        for hook in self._hooks * (made.requires_grad and not self.backward.has_freed):
            made.register_hook(hook)
        guard((made, each) for each in self.dependents)
        self._tracker.note_held(made)
        return made

    @property
    def _remedy(self) -> str:
        return f'Or have the call return it, with outputs=["loss", "{self._field.name}"].'

    def _check_room(self) -> None:
        name, tail, step = self._field.name, self._field.tail, self._tracker.figures()
        if (budget := self._room.most if self._room else step.room) is None:
            return  # It depends on what the step needs.
        size, made = int(tail.bytes * self._growth), int(tail.made * self._growth)
        if self._room:
            least, most = self._held + size, self._held + made
        elif self.backward.has_begun:
            least, most = size, sum(graph.left for graph in step.calls) + made
        else:  # The next steps will return it, with room for its gradient.
            held = sum(graph.plan.held for graph in step.calls)
            least, most = 2 * size, max(held + made, step.peak + size)
        if least > budget:
            error = BudgetError(least, budget, causes=(no_room_for(name),))
            raise self._tracker.restated(error, is_evaluation=self._room is not None)
        if most > budget:
            warnings.warn(
                f"The script reads {name}, which this step's plan left out. So it may hold "
                f"{format_size(most, round_up=True)}, where it has {format_size(budget)}. Allow "
                f"it more. {self._remedy}",
                stacklevel=1,
            )
