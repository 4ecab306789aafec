"""Places a job's weights before each call, and runs it as a chain if some are off the device."""

import gc
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from tightfit._backend.chained import ChainedCall
from tightfit._backend.engines import Engines, has_ranks
from tightfit._backend.router import Router, stacks_of
from tightfit_adapters import keeps_cache, pretrained_parts
from tightfit_chain import Stacks, Streamed, Unfit, modules_of
from tightfit_remat import BudgetError
from tightfit_step import plain_tensors

_CROWDED = (
    "Weights that could be offloaded were on the device, and a part of this call has run. Call it "
    "again: they will have left by then."
)
_NOT_STREAMED = (
    "Weights are offloaded only from a model that runs as a chain of repeated blocks, in a job of "
    "one process. So these all stay on the device."
)


class _Crowded(Exception):
    """A call has not fitted beside the weights on the device, and has been undone."""


class PlacingRouter(Router):
    """The calls of one function whose backend has a device, or may offload weights."""

    compiles = True
    """False if a call whose weights are all on the device runs as it is."""
    _streamable: tuple[Stacks, bool] | None = None

    def _route(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], largest: Mapping[int, int] | None
    ) -> Any:
        roots, offloading = modules_of(self._model, args, kwargs), self._owner.offloading
        stacks, placer = self._to_stream(roots, args, kwargs), offloading.placer
        (args, kwargs), streamed = offloading.before_call(roots.values(), stacks, (args, kwargs))
        try:
            if stacks and streamed:
                return self._streaming(stacks, streamed, args, kwargs, largest)
            if not self.compiles:
                return self._function(*args, **kwargs)
            return super()._route(args, kwargs, largest)
        except _Crowded:
            refusal = None
        except BudgetError as error:
            if not placer or (stacks and not placer.can_give_way):
                raise
            cause = _CROWDED if stacks else _NOT_STREAMED
            refusal = replace(error, causes=(*error.causes, cause))
        if placer and stacks:
            placer.give_way()
            self._refused.clear()
        del streamed
        gc.collect()  # The frames of the abandoned forward still hold its tensors.
        if refusal:
            raise refusal
        return self._route(args, kwargs, largest)

    @property
    def _may_start_again(self) -> bool:
        """Its Python then runs twice, which only a library's own model is known to bear."""
        placer = self._owner.offloading.placer
        return bool(placer and placer.can_give_way and self._pretrained)

    def _start_again(self, call: ChainedCall) -> None:
        if self._may_start_again and call.rewind():
            raise _Crowded

    def _to_stream(
        self, roots: Mapping[str, torch.nn.Module], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Stacks | None:
        """Returns the blocks whose weights this call could fetch as it goes."""
        if not ((placer := self._owner.offloading.placer) and self._may_chain) or has_ranks():
            return None
        if self._streamable is None or not self._streamable[0].are_of(roots):
            stacks = stacks_of(roots, self._owner.spec.remat.blocks)
            self._pretrained = [x for root in roots.values() for x in pretrained_parts(root)]
            devices = {each.device for root in roots.values() for each in root.parameters()}
            if placer.residence.wanted or placer.residence.has_away:  # Or the script has split it.
                devices.discard(torch.device("cpu"))
            is_plain = len(devices) <= 1 and not self._has_own_checkpoints(stacks, args, kwargs)
            self._streamable = stacks, is_plain and bool(stacks.lists)
        return self._streamable[0] if self._streamable[1] else None

    def _streaming(
        self,
        stacks: Stacks,
        streamed: Streamed,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        largest: Mapping[int, int] | None,
    ) -> Any:
        call = ChainedCall(
            self._owner,
            self._function,
            stacks,
            Engines(),
            self._pretrained,
            tuple(side for tensor in plain_tensors((args, kwargs)) for side in tensor.shape),
            largest,
            self._may_start_again,
            streamed,
            keeps_cache(self._model, args, kwargs),
        )
        try:
            return call.run(args, kwargs)
        except Unfit as unfit:
            refusal = unfit.error
        self._start_again(call)
        del call
        gc.collect()
        raise self._owner.tracker.restated(refusal, is_evaluation=not torch.is_grad_enabled())
