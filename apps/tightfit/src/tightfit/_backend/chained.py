"""Makes one call of a model or function as a chain."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from tightfit._backend.backend import Backend
from tightfit._backend.chain.rewind import Rewind
from tightfit._backend.engines import Engines
from tightfit_adapters import spare_weights, without_caches
from tightfit_chain import Fitted, Sharded, Stacks, Step, Streamed, Unfit
from tightfit_step import COMPILING, around_preparing, plain_tensors

_Call = Callable[..., Any]


@dataclass
class ChainedCall:
    """One call. `sides` are those of its arguments, and `pretrained` its transformers models."""

    owner: Backend
    function: _Call
    stacks: Stacks
    engines: Engines
    pretrained: Sequence[Any]
    sides: tuple[int, ...]
    largest: Mapping[int, int] | None
    may_rewind: bool
    """True if the whole graph may take over, should the chain not fit."""
    streamed: Streamed | None = None
    fills_cache: bool = False
    step: Step | None = field(default=None, init=False)
    libraries: int = field(default=0, init=False)
    """What CUDA's libraries took for good when the call began, if that counts against a budget."""
    _rewind: Rewind | None = field(default=None, init=False)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Raises `Unfit` if the chain has no room. Other ranks are told in the user's terms."""
        tracker, peers = self.owner.tracker, self.owner.chain.job.peers
        for group in self.engines.groups:
            group.stop_keeping(spare_weights)
        with peers.step(self.engines.sharding_ranks()):
            try:
                return tracker.run(self._run, args, kwargs, self.largest)
            except Unfit as unfit:
                if not self.engines.groups:
                    raise
                refusal = unfit.error
            raise tracker.restated(refusal, is_evaluation=not torch.is_grad_enabled())

    def rewind(self) -> bool:
        """Undoes what a refused call has run. Returns False if that cannot be done."""
        rewind, step, self._rewind, self.step = self._rewind, self.step, None, None
        return bool(rewind and step and rewind.restore(step))

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        owner, stacks, groups = self.owner, self.stacks, self.engines.groups
        backend, budget, peers = owner.chain, owner.spec.remat.limit, owner.chain.job.peers
        device = groups[0].device if groups else next(stacks.blocks[0].module.parameters()).device
        device = self.streamed.device if self.streamed else device
        self.libraries = backend.ready(stacks, device)
        taken = self.libraries + COMPILING * (device.type == "cpu")
        kind, room = budget.kind if budget else None, owner.tracker.room
        sharded = Sharded(groups, stacks, has_buffers=kind in ("total", "auto", "min"))
        mode = id(self.function), torch.is_grad_enabled(), room.use, sharded.mode
        spare = peers.spare(mode, self.sides, room.aim, room.most)
        may_keep = kind in ("total", "auto") and torch.is_grad_enabled()
        kept = sharded.keep(peers.begin(spare is not None, sharded.keepable(spare or 0) * may_keep))
        if self.may_rewind and not peers.has_fitted(mode, self.sides, room.most):
            self._rewind = Rewind(stacks.roots.values(), plain_tensors((args, kwargs)), device)
            taken += self._rewind.bytes
        backend.running = self.step = step = Step(
            backend.job, stacks, self.sides, device, taken, sharded, self.streamed, self.fills_cache
        )
        try:
            with ExitStack() as stack:
                stack.enter_context(without_caches(() if self.fills_cache else self.pretrained))
                for ddp in self.engines.replicas:
                    stack.enter_context(around_preparing(ddp, partial(_aside, step)))
                result = step.run(partial(self.function, *args, **kwargs), self.largest)
        finally:
            backend.running = None
        peers.note(
            Fitted(
                mode, self.sides, step.peak - kept * (not step.has_recomputed), step.has_recomputed
            )
        )
        owner.note_chain(has_tried_largest=bool(self.largest))
        return result


def _aside(step: Step, method: _Call, /, *args: Any, **kwargs: Any) -> Any:
    with step.aside():
        return method(*args, **kwargs)
