"""Where a job's weights are: on its device, or in the pool with their gradients and state.

A weight that is off the device is an ordinary CPU parameter, so the script can read, save, load and
clip it as any other. Only a call of the model and an optimizer's step bring it to the device.
"""

import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from tightfit_graph import disown, is_away, release_host
from tightfit_step import _torch
from tightfit_step._backward.in_backward.updates import parameters_of
from tightfit_step._observe.optimizers import Needs
from tightfit_step._offload.host import SMALLEST, Host, tensors_of
from tightfit_step._offload.optimizers import Optimizers
from tightfit_step._offload.stream import Stream, has_hooks
from tightfit_step._patches import release_patches, replace_attribute
from tightfit_step._torch.offload import (
    CONVERTING,
    SCALER_COPY,
    waiting_for_the_host,
)

_GUARDED = weakref.WeakKeyDictionary[nn.Module, "Residence"]()
_CPU = torch.device("cpu")


def may_leave(weight: torch.Tensor) -> bool:
    """True for a weight that is worth moving, and whose values are all in its own storage."""
    is_plain = bool(_torch.plain_tensors(weight)) or type(weight).__name__ == "Params4bit"
    return is_plain and weight.dim() > 1 and weight.nbytes >= SMALLEST and not weight.is_meta


class Residence:
    """One job's weights. `wanted` is the device that the user named, if any.

    `room` returns what is free for an update, and the total. `on_move` is told if any weight is
    away.
    """

    def __init__(
        self,
        wanted: torch.device | None,
        room: Callable[[], tuple[int, int]],
        on_move: Callable[[bool], None],
    ) -> None:
        self.wanted, self._room, self._on_move = wanted, room, on_move
        self.host: Host | None = None
        self.stream: Stream | None = None
        self.has_away = False
        self.optimizers = Optimizers(self)
        self.micro_batches = 1
        """The most training steps that have come before one update."""
        self._steps, self._has_moved = 0, False
        self._spare = list[weakref.ref[torch.Tensor]]()
        """The weights on the device that could leave it."""
        self._weights, self._staying = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._seen = weakref.WeakSet[Optimizer]()

    @property
    def device(self) -> torch.device:
        """That of the latest call."""
        assert self.host is not None
        return self.host.device

    def guard(self, root: nn.Module) -> None:
        """Has a later `root.to(device)` leave the large weights where they are."""
        _GUARDED[root] = self
        replace_attribute(self, nn.Module, CONVERTING, _guarded)

    def device_of(self, roots: Collection[nn.Module]) -> torch.device:
        if self.has_away and self.host:
            return self.host.device
        devices = (each.device for root in roots for each in root.parameters())
        return self.wanted or next((each for each in devices if each != _CPU), _CPU)

    def open(self, roots: Collection[nn.Module], limit: Callable[[torch.device], int]) -> Host:
        """Takes in the modules of a call, and puts all on the device but their large weights."""
        self.optimizers.check_not_torn()
        device = self.device_of(roots)
        weights = [each for root in roots for each in root.parameters()]
        if self.host is None or self.host.device != device:
            self.host = Host(device, not any(map(_torch.is_fake, weights)))
            self.stream = Stream(self.host)
        self.host.limit = limit(device)
        assert self.stream is not None
        self.stream.fill(())
        self._weights.update((each, None) for each in weights)
        if torch.is_grad_enabled():
            has_gradients = any(each.grad is not None for each in weights)
            self._steps = self._steps * has_gradients + 1
            self.micro_batches = max(self.micro_batches, 1 + has_gradients)
        for root in roots:
            self.guard(root)
            if (self.wanted or self.has_away) and _is_partly_elsewhere(root, device):
                root.to(device)
        return self.host

    def gather(self, roots: Collection[nn.Module]) -> None:
        """Puts these modules on the device as a whole, if one was named or weights have left it."""
        weights = [each for root in roots for each in root.parameters()]
        device = self.device_of(roots)
        if self.has_away or (self.wanted and any(each.device != device for each in weights)):
            self.open(roots, lambda _: 0)
            self.place(weights, ())

    def note_optimizer(self, optimizer: Optimizer) -> None:
        self._seen.add(optimizer)

    def may_move(self, weight: torch.Tensor) -> bool:
        return may_leave(weight) and not (weight in self._staying or has_hooks(weight))

    def keep_on_device(self, weight: torch.Tensor) -> None:
        """Has a weight stay from the next call on, since the forward uses it out of turn."""
        self._staying[weight] = None

    def needs(self) -> dict[torch.Tensor, tuple[Optimizer, Needs]]:
        """Returns each parameter's optimizer, if it has one, and what that takes for it alone."""
        assert self.host is not None
        return {
            weight: (optimizer, needs)
            for optimizer in sorted(self._seen, key=lambda each: bool(each.state))
            for weight, needs in self.optimizers.needs(optimizer, self.host.device).items()
        }

    def place(
        self,
        weights: Sequence[torch.Tensor],
        away: Collection[torch.Tensor],
        spare: Iterable[torch.Tensor] = (),
    ) -> None:
        """Puts those that are to be `away` in the pool, and all other weights on the device.

        The `spare` ones may be sent away too, should an update need their room.
        """
        host, self._spare = self.host, list(map(weakref.ref, spare))
        assert host is not None
        for optimizer in self._seen if host.is_real else ():
            if any(each in away for each in parameters_of(optimizer)):
                self.optimizers.check(optimizer, host.device)
        leaving = [x for x in weights if x in away and not (is_away(x) and _is_ready(x, host))]
        coming = [x for x in weights if x not in away and not host.is_here(x)]
        self.has_away = bool(away)
        self._has_moved |= bool(leaving or coming)
        if self.has_away and host.device.type == "cuda":
            replace_attribute(self, *SCALER_COPY, waiting_for_the_host)
        with torch.inference_mode(False), torch.no_grad():
            for moving in leaving, coming:  # What leaves makes room for what comes.
                if moving is coming and coming and host.device.type == "cuda":
                    torch.cuda.empty_cache()  # No cap is in force between calls.
                for weight in moving:
                    if not _is_ready(weight, host):  # Its `to` moves its scales, or quantizes it.
                        weight.data = weight.to(host.device).data
                    host.move_weight(weight, away=moving is leaving)
                for optimizer in self._seen:
                    self._move_state(optimizer, weights if moving is coming else leaving)
        if leaving and host.is_real:  # Activations now have less of the host's budget.
            release_host()
        if leaving or coming:
            host.pool.trim()
            self._on_move(self.has_away)

    def before_update(self, optimizer: Optimizer) -> None:
        """Comes before any optimizer's `step()`, and before that one's own hooks."""
        if self.host is None:  # A closure may make the first call.
            self.optimizers.watch(optimizer)
        elif any(each in self._weights for each in parameters_of(optimizer)):
            self._seen.add(optimizer)
            self.micro_batches, self._steps = max(self.micro_batches, self._steps), 0
            if not self.optimizers.is_updating:
                with torch.no_grad():
                    self._move_state(optimizer, parameters_of(optimizer))
            self.optimizers.watch(optimizer)

    def host_for(self, optimizer: Optimizer) -> Host | None:
        own = (each for each in parameters_of(optimizer) if each in self._weights)
        return self.host if any(map(is_away, own)) else None

    def make_room(self, needed: Callable[[], int]) -> tuple[int, int]:
        assert self.stream is not None
        self.stream.keep(())
        spare = [weight for each in self._spare if (weight := each()) is not None]
        if spare and needed() > self._room()[0]:
            self.place(spare, set(spare))
        return self._room()

    def close(self, root: nn.Module) -> None:
        """Undoes its hooks. A model that is partly off a card goes to the host as a whole."""
        self.optimizers.close()
        release_patches(self)
        for each in [each for each, owner in _GUARDED.items() if owner is self]:
            del _GUARDED[each]
        if self.stream:
            self.stream.keep(())
            if not self.stream.is_waiting:
                release_patches(self.stream)
        states = [state for optimizer in self._seen for state in optimizer.state.values()]
        is_split = len({each.device for each in root.parameters()}) > 1
        if is_split and (self.wanted or self.has_away):
            root.to(_CPU)
            for state in states:
                state.update((key, value.cpu()) for key, value in tensors_of(state))
        weights = [x for each in root.parameters() for x in (each, each.grad) if x is not None]
        disown([*weights, *(value for state in states for _, value in tensors_of(state))])
        if self.host:
            self.host.pool.trim()
        self.host, self.stream, self.has_away = None, None, False

    def _move_state(self, optimizer: Optimizer, weights: Iterable[torch.Tensor]) -> None:
        assert self.host is not None
        own = [x for x in weights if x in optimizer.state and x in self._weights]
        if own and self._has_moved:  # Or the state is where the optimizer wants it.
            groups = {x: group for group in optimizer.param_groups for x in group["params"]}
            for weight in own:
                self.host.move_state(optimizer.state[weight], groups[weight], is_away(weight))


def _is_ready(weight: torch.Tensor, host: Host) -> bool:
    """False for a 4-bit weight whose scales, which stay on the device, are not there yet."""
    if not hasattr(weight, "quant_state"):
        return True
    return weight.quant_state is not None and weight.quant_state.absmax.device == host.device


def _is_partly_elsewhere(root: nn.Module, device: torch.device) -> bool:
    small = (each for each in root.parameters() if not may_leave(each))
    return any(each.device != device for each in (*small, *root.buffers()))


def _guarded(convert: Callable[..., nn.Module]) -> Callable[..., nn.Module]:
    def guarded(module: nn.Module, change: Callable[[Any], Any], *args: Any, **kwargs: Any) -> Any:
        owner = _GUARDED.get(module)
        if owner is None or not (owner.wanted or owner.has_away):
            return convert(module, change, *args, **kwargs)
        device = owner.device_of([module])
        if device == _CPU or change(torch.empty(0, device=_CPU)).device != device:
            return convert(module, change, *args, **kwargs)
        large = [each for each in module.parameters() if each.is_cpu and may_leave(each)]
        staying = {id(x) for each in large for x in (each, each.grad)}

        def only_cast(tensor: torch.Tensor) -> Any:
            if id(tensor) not in staying:
                return change(tensor)
            dtype = change(torch.empty(0, dtype=tensor.dtype, device=_CPU)).dtype
            return tensor if dtype == tensor.dtype else tensor.to(dtype)

        return convert(module, only_cast, *args, **kwargs)

    return guarded
