"""What optimizers hold: their state, made or not, and the temporaries of an update.

Both are read off one step of the optimizer's own code, on tensors that have only shapes. If that
code needs values, its first real update is measured instead.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim import Optimizer

from tightfit_graph import is_away
from tightfit_step import _torch
from tightfit_step._backward.in_backward.handle import owner_of
from tightfit_step._backward.in_backward.updates import parameters_of
from tightfit_step._observe.meter import NUMBERS, Meter
from tightfit_step._patches import install_patch, users_of


@dataclass(frozen=True)
class Needs:
    """The memory of some optimizers, in bytes."""

    name: str = ""
    state: int = 0
    temporaries: int = 0
    assumed: int = 0
    """State that would be AdamW's, for the parameters whose optimizer has not been seen."""


class Optimizers:
    """The optimizers that update a job's parameters, held weakly."""

    def __init__(self) -> None:
        self.has_stepped = False
        """True once all the state that there will be can be taken to exist."""
        self._tried = WeakKeyDictionary[Optimizer, dict[int, Needs | None]]()
        self._measuring = WeakKeyDictionary[Optimizer, Meter]()

    def __contains__(self, optimizer: Optimizer) -> bool:
        return optimizer in self._tried

    def add(self, optimizer: Optimizer) -> None:
        """Adds an optimizer, in the place of any for the same parameters that has never run."""
        own = set(parameters_of(optimizer))
        for other in [each for each in self._tried if each is not optimizer and not each.state]:
            if not own.isdisjoint(parameters_of(other)):
                del self._tried[other]
        self._tried.setdefault(optimizer, {})

    def forget_needs(self) -> None:
        for tried in self._tried.values():
            tried.clear()

    def tensors(self) -> list[torch.Tensor]:
        """Returns the state that exists, in `state` or in any other attribute."""
        own = [v for each in self._tried for k, v in vars(each).items() if k != "param_groups"]
        found = _torch.dense_parts(own, but=torch.nn.Parameter)
        return [each for each in found if not (getattr(each, "is_paged", False) or is_away(each))]

    def measure(self, optimizer: Optimizer) -> Callable[[], object] | None:
        """Starts to measure an update, if nothing is known of it. Returns what stops the meter."""
        if None not in self._tried[optimizer].values():
            return None
        meter = self._measuring[optimizer] = Meter()
        meter.start()
        return meter.stop

    def end_measuring(self, optimizer: Optimizer, device: torch.device) -> Meter | None:
        """Takes in the measurement of an update that has ended, and returns its meter, if any."""
        if meter := self._measuring.pop(optimizer, None):
            meter.stop()
            temporaries = meter.peak - meter.live + NUMBERS
            needs = Needs(
                type(optimizer).__name__, meter.storages.bytes()[None, device], temporaries
            )
            tried = self._tried[optimizer]
            tried.update({count: needs for count, each in tried.items() if each is None})
        return meter

    def needs(self, trained: Collection[torch.Tensor], device: torch.device) -> Needs:
        everything, found = set(trained), []
        rest = set() if self.has_stepped else set(trained)
        for optimizer, tried in self._tried.items():
            own = [each for each in parameters_of(optimizer) if each in everything]
            if len(own) not in tried:
                tried[len(own)] = _trial(optimizer, own, device)
            if needs := tried[len(own)]:
                is_apart = not all(map(owner_of, own))  # Or the plan counts its temporaries.
                found.append(Needs(needs.name, needs.state, needs.temporaries * is_apart))
            elif optimizer.state:
                found.append(Needs(type(optimizer).__name__))
            rest.difference_update(own if needs or optimizer.state else ())
        return Needs(
            " and ".join(dict.fromkeys(each.name for each in found)),
            sum(each.state for each in found),
            max((each.temporaries for each in found), default=0),
            2 * sum(_torch.local_bytes(each) for each in rest if each.device == device),
        )


def watch_updates(watcher: object) -> None:
    """Has the watcher's `before_update`, `begin_update` and `after_update` called at each step."""

    def before(optimizer: Optimizer, has_closure: bool) -> list[Callable[[], object]]:
        watchers = users_of(watch_updates)
        for each in watchers:  # All may refuse before any has changed the process.
            each.before_update(optimizer)
        return [end for each in watchers for end in each.begin_update(optimizer, has_closure)]

    def after(optimizer: Optimizer) -> None:
        for each in reversed(users_of(watch_updates)):  # Meters stop in the reverse order.
            each.after_update(optimizer)

    install_patch(watch_updates, watcher, lambda: _torch.around_updates(before, after))


def update_bytes(parameters: Iterable[torch.Tensor]) -> list[int]:
    """Returns the temporaries of each parameter's update in backward, or 0 where it has none."""
    known: dict[Any, int] = {}
    found = []
    for parameter in parameters:
        owner = owner_of(parameter)
        group = owner and _group_of(owner.optimizer, parameter)
        if (key := (id(group), parameter.shape, parameter.dtype)) not in known and owner:
            needs = _trial(owner.optimizer, [parameter], parameter.device)
            known[key] = needs.temporaries if needs else 2 * _torch.local_bytes(parameter)
        found.append(known.get(key, 0))
    return found


def needs_of_each(
    optimizer: Optimizer, device: torch.device, known: dict[Any, Needs]
) -> dict[torch.Tensor, Needs]:
    """Returns what updating each trained parameter alone would take on a device.

    `known` keeps the answers for later calls. If none is found, it is AdamW's in float32.
    """
    found = {}
    for index, group in enumerate(optimizer.param_groups):
        for each in (x for x in group["params"] if x.requires_grad or x.grad is not None):
            if (key := (index, each.shape, each.dtype, device)) not in known:
                needs = _trial(optimizer, [each], device, is_moved=True)
                known[key] = needs or Needs("", 8 * each.numel(), 8 * each.numel())
            found[each] = known[key]
    return found


def temporaries_on(optimizer: Optimizer, device: torch.device) -> int:
    """Returns the temporaries of a whole update, if all its parameters were on a device."""
    trained = [each for each in parameters_of(optimizer) if each.requires_grad]
    return (_trial(optimizer, trained, device, is_moved=True) or Needs()).temporaries


def _group_of(optimizer: Optimizer, parameter: torch.Tensor) -> dict[str, Any]:
    return next(g for g in optimizer.param_groups if any(p is parameter for p in g["params"]))


def _trial(
    optimizer: Optimizer, own: list[torch.Tensor], device: torch.device, is_moved: bool = False
) -> Needs | None:
    """Returns the needs of an update of these parameters, or None if it must have values.

    Only those on the device count, unless each `is_moved` there for its update.
    """
    if getattr(optimizer, "is_paged", False):  # Its state is in memory that the driver moves out.
        return Needs(type(optimizer).__name__)
    wanted, meter, groups = {x for x in own if is_moved or x.device == device}, _Valueless(), []
    # torch chooses the form of an update from real tensors.
    there = [torch.empty(0, device=device)] * is_moved
    try:
        with _torch.only_shapes():
            for group in optimizer.param_groups:
                if real := [each for each in group["params"] if each in wanted]:
                    stand_ins = {"params": [_stand_in(each, device) for each in real]}
                    groups.append(group | _torch.chosen_form(group, there or real) | stand_ins)
            if not groups:
                return Needs(type(optimizer).__name__)
            twin = _torch.bare_twin(optimizer, groups, defaultdict(dict))
            with meter.reading():
                _torch.step_unhooked(twin)
    except Exception:  # It is somebody else's code, and may fail in any way.
        return None
    return Needs(type(optimizer).__name__, meter.live, meter.peak - meter.live + NUMBERS)


def _stand_in(parameter: torch.Tensor, device: torch.device) -> torch.Tensor:
    local = _torch.local(parameter)
    made = torch.empty(local.shape, dtype=local.dtype, device=device, requires_grad=True)
    made.grad = torch.empty_like(made)
    return made


class _Valueless(Meter):
    """A meter under which an optimizer runs on tensors that have only shapes."""

    counts_while_compiling = True

    def call(self, op: Any, args: Any, kwargs: Any) -> Any:
        name = op.overloadpacket.__name__
        if name == "_local_scalar_dense":
            return 1.0
        # These make no tensor, and some of them want values.
        is_in_place = name.startswith(("_fused_", "_foreach_")) and name.endswith("_")
        return None if is_in_place else super().call(op, args, kwargs)
