"""Fills the stand-ins of offloaded weights as forward and backward reach them.

A forward notes which autograd nodes it made while each was filled. Backward fills it again for
those nodes. A gradient leaves as soon as autograd has it, and is the weight's `.grad` once the
backward has ended.
"""

import sys
import threading
import weakref
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from tightfit_graph import Wait, is_away
from tightfit_step import _torch
from tightfit_step._backward.backwards import Backward, observe_backwards
from tightfit_step._offload.host import Host
from tightfit_step._patches import watch_data
from tightfit_step._stand_ins import StandIn, stand_in_of
from tightfit_step._torch.offload import unwatched

_STAYS = "_tightfit_stays"


@dataclass(eq=False)
class Stay:
    """A part of a forward that had these stand-ins filled, and the autograd nodes that it made."""

    stand_ins: Sequence[StandIn]
    start: int
    stop: int = sys.maxsize
    earlier: "Stay | None" = None
    """The stay whose weights are fetched during this one's backward."""
    is_block: bool = False
    """True if its gradients may still be on their way out during the next backward."""


class Stays:
    """The stays of one forward. Its autograd graph holds this."""

    def __init__(self, stream: "Stream") -> None:
        self.stream = stream
        self.stand_ins, self.each = list[StandIn](), list[Stay]()

    def hang_on(self, results: object) -> None:
        for result in _torch.plain_tensors(results):
            if result.grad_fn is not None:
                result.grad_fn.metadata[self] = None  # type: ignore[index]


class Stream:
    """The stand-ins of one job."""

    def __init__(self, host: Host) -> None:
        self._host, self._filled = host, dict[StandIn, None]()
        self._forwards, self._lock = weakref.WeakSet[Stays](), threading.RLock()
        self._gradients: dict[torch.Tensor, torch.Tensor | None] | None = None
        """The weights' gradients while a backward runs."""
        self._now: tuple[Stay, ...] = ()
        self._sending, self._sent = list[Wait](), list[Wait]()

    @property
    def is_waiting(self) -> bool:
        """True if the autograd graph of a forward that had stand-ins is alive."""
        return bool(self._forwards)

    def begin(self) -> Stays:
        self.fill(())
        observe_backwards(self)
        watch_data(self, _on_data)
        self._forwards.add(stays := Stays(self))
        return stays

    def stand_in(self, weight: torch.Tensor, stays: Stays) -> tuple[StandIn, torch.Tensor]:
        stays.stand_ins.append(made := StandIn(weight, self._host.device, self._host.copier))
        parameter = made.parameter()
        if parameter.requires_grad:
            vars(parameter)[_STAYS] = stays
            parameter.register_post_accumulate_grad_hook(_on_gradient)
        return made, parameter

    def fill(self, now: Collection[StandIn], ahead: Collection[StandIn] = ()) -> None:
        """Has these filled, starts on those `ahead`, and empties all others."""
        self._keep({*now, *ahead})
        self._start(now)
        for each in now:
            each.wait()
        self._start(ahead)

    def keep(self, wanted: Collection[StandIn]) -> None:
        """Empties all but these, and returns once the script may change the weights."""
        try:
            self._keep(wanted)
        finally:
            self._host.copier.finish()

    def before_backward(self, backward: Backward) -> None:
        nodes = _nodes(backward.roots) if self._forwards else []
        leaves = (vars(x.variable).get(_STAYS) for x in nodes if hasattr(x, "variable"))
        reached = {*leaves, *(key for node in nodes for key in node.metadata)}
        forwards = [each for each in self._forwards if each in reached]
        if not (weights := {x.weight: None for each in forwards for x in each.stand_ins}):
            return
        if any(each in weights for each in backward.inputs):
            raise RuntimeError(
                "autograd.grad and backward(inputs=...) cannot be asked for an offloaded weight. "
                "Call backward() and read its .grad, or turn offload off."
            )
        if any(map(has_hooks, weights)):
            raise RuntimeError(
                "A gradient hook was put on an offloaded weight after the forward, and would not "
                "run. Register it before the call, which then keeps that weight on the device."
            )
        stays = [stay for each in forwards for stay in each.each]
        for node in nodes:
            number = _torch.node_id(node)
            if own := tuple(stay for stay in stays if stay.start <= number < stay.stop):
                backward.at_end.callback(node.register_prehook(partial(self._reach, own)).remove)
        # The script's own terms, such as a penalty, would be added while copies are under way.
        self._gradients = {each: each.grad for each in weights if is_away(each)}
        backward.at_end.callback(self._end)
        for each in self._gradients:
            each.grad = None

    def on_gradient(self, weight: torch.Tensor, gradient: torch.Tensor) -> None:
        with self._lock:
            if self._gradients is None or weight not in self._gradients:
                raise RuntimeError(
                    "This backward belongs to a forward whose weights have been moved since. Run "
                    "it before the next call, and before tightfit.remove."
                )
            host, total = self._host, self._gradients[weight]
            if total is None:
                wait = host.copier.send(gradient, total := host.empty_like(weight))
            else:
                if total.stride() != weight.stride():
                    total = host.empty_like(weight).copy_(total)
                wait = host.copier.add(gradient, total)
            self._gradients[weight] = total
            self._sending.append(wait)

    @_torch.untraced
    def _reach(self, stays: tuple[Stay, ...], _: object) -> None:
        with self._lock, unwatched():
            if stays == self._now:
                return
            self._land()
            if not (any(x.is_block for x in self._now) and any(x.is_block for x in stays)):
                self._land()
            self._now = stays
            earlier = (stay.earlier for stay in stays if stay.earlier)
            self.fill(_of(stays), _of(earlier))

    def _land(self) -> None:
        """Frees the gradients of the stay before the last."""
        for wait in self._sent:
            wait()
        self._sent, self._sending = self._sending, []

    @_torch.untraced
    def _end(self) -> None:
        gradients, self._gradients, self._now = self._gradients or {}, None, ()
        try:
            self._land()
            self._land()
            self.keep(())
        finally:
            for weight, total in gradients.items():
                if total is not None:
                    weight.grad = total if weight.grad is None else total.add_(weight.grad)

    def _keep(self, wanted: Collection[StandIn]) -> None:
        for each in [x for x in self._filled if x not in wanted]:
            del self._filled[each]
            each.empty()

    def _start(self, stand_ins: Iterable[StandIn]) -> None:
        for each in stand_ins:
            self._filled[each] = None
            each.start()


def has_hooks(weight: torch.Tensor) -> bool:
    """True if something must see a weight's gradient during backward, and so on the device."""
    return bool(_torch.gradient_hooks(weight) or _torch.hooks_after_storing(weight))


def _of(stays: Iterable[Stay]) -> list[StandIn]:
    return [each for stay in stays for each in stay.stand_ins]


def _nodes(roots: Collection[Any]) -> list[Any]:
    found = list(seen := {node for node, _ in _torch.root_edges(roots) if node is not None})
    for node in found:
        for parent, _ in node.next_functions:
            if parent is not None and parent not in seen:
                seen.add(parent)
                found.append(parent)
    return found


@_torch.untraced
def _on_gradient(parameter: torch.Tensor) -> None:
    gradient, parameter.grad = parameter.grad, None
    if gradient is not None and (owner := stand_in_of(parameter)):
        with unwatched():
            vars(parameter)[_STAYS].stream.on_gradient(owner.weight, gradient)


def _on_data(tensor: torch.Tensor, data: torch.Tensor, is_set: bool, _: object) -> None:
    if not is_set and (owner := stand_in_of(tensor)) and not data.is_inference():
        owner.note_alias(data)
    elif owner := stand_in_of(tensor):
        owner.is_written |= not is_set
