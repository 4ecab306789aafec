"""Watches what the script does between `backward()` and `step()`.

The plain loop updates at the end of that interval, and this one has done so at its start. The
weights are equal only if nothing that an update reads is used or changed meanwhile: gradients,
weights and settings.
"""

import linecache
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch.optim import Optimizer

from tightfit_step import _torch
from tightfit_step._backward.in_backward.loop import TrainingLoop
from tightfit_step._backward.in_backward.updates import parameters_of
from tightfit_step._patches import replace_attribute, watch_data

_INTERVAL = "_tightfit_interval"
"""The attribute by which a parameter that is watched holds its `Interval`."""
_BOOKKEEPERS = re.compile(r"tightfit(_\w+)?\.|torch\.(_dynamo|_subclasses|distributed\.fsdp)\.")
"""The modules that look at a parameter without any effect on its update."""
_ONLY_ASKS = re.compile(r"^\s*assert |\(\w+\.grad is (not )?None for ")
"""A line that makes sure that the gradients are gone, and does not pass over those that are."""
_CLIPPING = "Clipping by the global norm or by value needs the gradients before the update"
_TOO_LATE = "under step_in_backward the update has been made by then"


def refusal(cause: str, remedy: str = "Leave that out") -> RuntimeError:
    return RuntimeError(f"{cause}. {remedy}, or do not call step_in_backward.")


class Interval:
    """The time between a backward and its `step()`, for one optimizer.

    A conflict is raised at once in a loop that has called `step()`, and else by the first one. A
    loop with no `step()` has no such interval: there each backward is an update.
    """

    def __init__(self, optimizer: Optimizer, loop: TrainingLoop) -> None:
        self._optimizer, self._loop = optimizer, loop
        self.is_watching, self._has_stepped = True, False
        self._conflict: RuntimeError | None = None
        self._versions: dict[torch.Tensor, int] = {}
        """The parameters that have been updated, with the version that this left them at."""
        self._norms: dict[torch.Tensor, torch.Tensor] = {}
        self._settings: dict[str, Any] = {}
        self._is_dropped = False

    def __reduce__(self) -> Any:
        return _torch.SAVED_AS_NOTHING

    @contextmanager
    def updating(self, parameters: list[torch.Tensor], keeps_norms: bool) -> Iterator[None]:
        """Lets an update's own code look at every `.grad`, and then opens the interval."""
        if any(each in self._versions for each in parameters):
            self._conflict = None  # This is the cause of any other.
            self._refuse(
                "Several backward passes came with no step() between them, and under "
                "step_in_backward each updates the parameters. Gradient accumulation cannot work "
                "with it, and neither can a skipped step() or a discarded backward",
                "Call step() once after each backward()",
            )
        if keeps_norms:
            self._norms |= {each: torch.linalg.vector_norm(each.grad) for each in parameters}
        self.is_watching = False
        try:
            yield
        finally:
            self.is_watching = True
        for parameter in parameters:
            self._versions[parameter] = _torch.version(parameter)
            setattr(parameter, _INTERVAL, self)

    def drop(self, parameters: list[torch.Tensor]) -> None:
        """Drops their gradients with no update, which is right if the script discards them too."""
        self._is_dropped = True
        for parameter in parameters:
            parameter.grad = None
            setattr(parameter, _INTERVAL, self)

    def after_backward(self) -> None:
        self._versions = {each: _torch.version(each) for each in self._versions}
        settings = _settings(self._optimizer).items()
        self._settings = {k: x.clone() if isinstance(x, torch.Tensor) else x for k, x in settings}

    def look_for_changes(self) -> None:
        if self._conflict or not self._versions:
            return
        now = _settings(self._optimizer)
        for name, then in self._settings.items():
            if now.get(name) is not then and not torch.as_tensor(now.get(name) == then).all():
                self._refuse(
                    f"The optimizer's {name} went from {then} to {now.get(name)} between "
                    f"backward() and step(), but {_TOO_LATE}",
                    "Change it before backward() or after step()",
                )
        if any(_torch.version(each) != then for each, then in self._versions.items()):
            cause = f"A parameter was changed between backward() and step(), but {_TOO_LATE}"
            self._refuse(cause, "Change it after step()")

    def step(self) -> None:
        self._has_stepped = True
        if self._is_dropped:
            self._refuse(
                "The gradients before this step() were inf or NaN, so step_in_backward dropped "
                "them without an update",
                "Skip such a step and call zero_grad()",
            )
        self.look_for_changes()
        if conflict := self._close():
            raise conflict

    def end(self) -> RuntimeError | None:
        """Stops watching. Returns the error for a last `step()` that was skipped."""
        is_skipped = self._has_stepped and bool(self._versions)
        self._close()
        cause = f"The step() after the last backward() was skipped, but {_TOO_LATE}"
        return refusal(cause, "Skip the backward() too") if is_skipped else None

    @_torch.untraced
    def used(self, parameter: torch.Tensor, name: str, user: FrameType, is_cleared: bool) -> Any:
        """Notes that the code in `user` reads or sets an attribute. May return a value for it."""
        code = user.f_code
        if _BOOKKEEPERS.match(user.f_globals.get("__name__", "")):
            return None
        if name == "grad" and parameter in self._norms and self._loop.is_taking_norm(user):
            return self._norms[parameter]
        is_cleared = name == "grad" and (is_cleared or code.co_name == "zero_grad")
        self._is_dropped &= not is_cleared
        if parameter not in self._versions:
            return None
        if "clip_grad" in code.co_qualname:  # This can be no loop without a step().
            self._close()
            raise refusal(f"{_CLIPPING}, but {_TOO_LATE}")
        if self._conflict or _ONLY_ASKS.search(linecache.getline(code.co_filename, user.f_lineno)):
            return None
        act = "discards a gradient" if is_cleared else f"uses a parameter's .{name}"
        where = f"{code.co_qualname} ({code.co_filename}:{user.f_lineno})"
        self._refuse(f"{where} {act} between backward() and step(), but {_TOO_LATE}")
        return None

    def _refuse(self, cause: str, *remedy: str) -> None:
        self._conflict = self._conflict or refusal(cause, *remedy)
        if self._has_stepped and (conflict := self._close()):
            raise conflict

    def _close(self) -> RuntimeError | None:
        for parameter in parameters_of(self._optimizer):
            vars(parameter).pop(_INTERVAL, None)
        conflict, self._conflict, self._is_dropped = self._conflict, None, False
        self._versions, self._norms, self._settings = {}, {}, {}
        return conflict


def watch_attributes(user: object, kind: type) -> None:
    """Shows an `Interval` each use of `.grad`, and of `.data`, whose writes no version counts."""
    replace_attribute(user, kind, "grad", _watched_grad)
    watch_data(user, _on_data)


def _on_data(tensor: torch.Tensor, _: object, __: bool, user: FrameType) -> None:
    interval = vars(tensor).get(_INTERVAL)
    if isinstance(interval, Interval) and interval.is_watching:
        interval.used(tensor, "data", user, False)


def _watched_grad(original: Any) -> property:
    @_torch.skipped
    def read(parameter: torch.Tensor) -> Any:
        interval = vars(parameter).get(_INTERVAL)
        if isinstance(interval, Interval) and interval.is_watching:
            stand_in = interval.used(parameter, "grad", sys._getframe(1), False)
            if stand_in is not None:
                return stand_in
        return original.__get__(parameter)

    @_torch.skipped
    def write(parameter: torch.Tensor, value: Any) -> None:
        interval = vars(parameter).get(_INTERVAL)
        if isinstance(interval, Interval) and interval.is_watching:
            interval.used(parameter, "grad", sys._getframe(1), value is None)
        original.__set__(parameter, value)

    return property(read, write, original.__delete__)


def _settings(optimizer: Optimizer) -> dict[str, Any]:
    """Returns all that steers an update: the groups' values and the optimizer's own numbers."""
    public = {k: x for k, x in vars(optimizer).items() if not k.startswith("_")}
    found: dict[str, Any] = {k: x for k, x in public.items() if isinstance(x, int | float)}
    for index, group in enumerate(optimizer.param_groups):
        for key, value in group.items():
            if key != "params":
                found[f"{key} in group {index}"] = value.copy() if type(value) is list else value
    return found | {"state": f"{len(optimizer.state)} entries at {id(optimizer.state):#x}"}
