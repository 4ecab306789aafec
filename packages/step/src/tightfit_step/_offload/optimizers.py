"""Takes over `optimizer.step()` while some of that optimizer's parameters are off the device.

The update is made in the last hook before `step()`, or once its closure has returned. The step
itself then finds no gradients, and the first hook after it gives them back.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import torch
from torch.optim import Optimizer

from tightfit_graph import is_away
from tightfit_remat import BudgetError, format_size
from tightfit_step import _torch
from tightfit_step._backward.in_backward.updates import parameters_of, updates_each_alone
from tightfit_step._interrupts import uninterrupted
from tightfit_step._observe.optimizers import Needs, needs_of_each
from tightfit_step._offload.host import Host
from tightfit_step._offload.update import Update, least_room
from tightfit_step._torch.offload import hook_innermost


class Weights(Protocol):
    def host_for(self, optimizer: Optimizer) -> Host | None:
        """Returns the job's host, if some of this optimizer's parameters are in it."""

    def make_room(self, needed: Callable[[], int]) -> tuple[int, int]:
        """Frees what it can if an update has less than it needs. Returns its room and the total."""


class Optimizers:
    """The optimizers of one job."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._hooks = WeakKeyDictionary[Optimizer, Callable[[], None]]()
        self._checked = WeakKeyDictionary[Optimizer, int]()
        self._known = WeakKeyDictionary[Optimizer, dict[Any, Needs]]()
        self._after = WeakKeyDictionary[Optimizer, list[ExitStack]]()
        """What is still to do after each running `step()`. A subclass's may call its base's."""
        self.is_updating = False
        self._torn: RuntimeError | None = None

    def needs(self, optimizer: Optimizer, device: torch.device) -> dict[torch.Tensor, Needs]:
        return needs_of_each(optimizer, device, self._known.setdefault(optimizer, {}))

    def check(self, optimizer: Optimizer, device: torch.device) -> None:
        """Raises unless the optimizer gives the same weights when it takes a few at a time."""
        if self._checked.get(optimizer) == (count := len(parameters_of(optimizer))):
            return
        if not updates_each_alone(optimizer, device):
            raise ValueError(
                f"The weights do not fit on the device, so they are updated a few at a time. "
                f"{type(optimizer).__name__} could not be shown to give the same result that way: "
                "it may use all its parameters together. No weight has changed. Use an optimizer "
                "that updates each parameter alone, or a total that holds the whole job."
            )
        self._checked[optimizer] = count

    def check_not_torn(self) -> None:
        """Raises once more for an update that stopped halfway, since the script has gone on."""
        error, self._torn = self._torn, None
        if error:
            raise error

    def watch(self, optimizer: Optimizer) -> None:
        """Hooks the step that is about to run, inside the script's own hooks."""
        if not self.is_updating:
            self._hooks.pop(optimizer, lambda: None)()
            self._hooks[optimizer] = hook_innermost(optimizer, self._before, self._end)

    def close(self) -> None:
        for remove in self._hooks.values():
            remove()
        self._hooks.clear()

    @_torch.untraced
    def _before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.is_updating:
            return None
        self._after.setdefault(optimizer, []).append(after := ExitStack())
        self.check_not_torn()
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._update(optimizer, after)
            return None
        if host := self._weights.host_for(optimizer):
            self.check(optimizer, host.device)

        def then_update() -> Any:
            loss = closure()
            self._update(optimizer, after)
            return loss

        if "closure" not in kwargs:
            return (args[0], then_update, *args[2:]), kwargs
        kwargs["closure"] = then_update  # In place, since the tracker watches this dict's life.
        return args, kwargs

    @_torch.untraced
    def _end(self, optimizer: Optimizer, *_: object) -> None:
        if not self.is_updating and (running := self._after.get(optimizer)):
            running.pop().close()

    @_torch.untraced
    def _update(self, optimizer: Optimizer, later: ExitStack) -> None:
        if (host := self._weights.host_for(optimizer)) is None:
            return
        self.check(optimizer, host.device)
        # A scaler adds up its flags of both devices, and a fused kernel skips only for a 1.
        if isinstance(flags := getattr(optimizer, "found_inf", None), torch.Tensor):
            vars(optimizer)["found_inf"] = flags.clamp(max=1)
        needs = self.needs(optimizer, host.device)
        room = self._room(optimizer, {x: own for x, own in needs.items() if x.grad is not None})
        gradients = {each: each.grad for each in needs if each.grad is not None}
        update = Update(optimizer, gradients, needs, host, room)
        with uninterrupted(), ExitStack() as after, torch.no_grad():
            after.callback(_set_gradients, gradients)
            _set_gradients(dict.fromkeys(gradients))
            self.is_updating = True
            try:
                update.run()
            except Exception as error:
                if not update.begun:
                    raise
                self._torn = _torn(optimizer, len(update.begun), len(gradients), error)
                raise _torn(optimizer, len(update.begun), len(gradients), error) from error
            finally:
                self.is_updating = False
            after.callback(update.updates.count)
            later.push(after.pop_all())

    def _room(self, optimizer: Optimizer, needs: Mapping[torch.Tensor, Needs]) -> int:
        def needed() -> int:
            each = (
                least_room(optimizer, weight, own) if is_away(weight) else own.temporaries
                for weight, own in needs.items()
            )
            return max(each, default=0)

        room, total = self._weights.make_room(needed)
        if (missing := needed() - room) > 0:
            cause = f"One weight takes {format_size(needed())} with its gradient and its state."
            raise BudgetError(
                total + 2 * missing,  # A part of any more goes to the margins.
                total,
                causes=(f"{cause} No weight has changed.",),
                remedies=("use torch's AdamW or SGD, which take a weight in parts",),
                kind="total",
                subject=f"{type(optimizer).__name__}'s update",
            )
        return room


def _set_gradients(gradients: dict[torch.Tensor, Any]) -> None:
    for weight, gradient in gradients.items():
        weight.grad = gradient


def _torn(optimizer: Optimizer, begun: int, count: int, error: Exception) -> RuntimeError:
    return RuntimeError(
        f"{type(optimizer).__name__}'s update stopped partway with a {type(error).__name__}. Up to "
        f"{begun} of its {count} parameters have been updated and the others have not, so the "
        "model is in neither step's state. Load a checkpoint before training goes on."
    )
