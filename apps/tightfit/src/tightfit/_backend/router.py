"""Runs each call of a model as a chain of blocks, or as a whole graph.

The chain starts sooner, and takes any model. The whole graph can go lower, since it plans across
blocks. So that comes first only under `min` or for a model of few equal blocks, and otherwise only
once the chain has not fitted. It needs a model that traces without a graph break. DDP and FSDP2
would cut it up, so under DDP it never comes first, and under FSDP2 it is never used.
"""

import gc
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch.utils import checkpoint

from tightfit._backend.backend import Backend, EffectsError
from tightfit._backend.chained import ChainedCall
from tightfit._backend.engines import Engines, has_ranks
from tightfit._spec.model import SpecError
from tightfit._torch import frames
from tightfit_adapters import (
    files_with_scans,
    is_layer,
    keeps_cache,
    offers_checkpoint,
    pretrained_parts,
    scans_as_ops,
)
from tightfit_chain import Prospect, Stacks, Unfit, find_stacks, modules_of, named_by
from tightfit_step import packs_saved_tensors, plain_tensors, runs_collectives

_Call = Callable[..., Any]
_Sides = tuple[int, ...]
_CHECKPOINTS = checkpoint.checkpoint, checkpoint.checkpoint_sequential
_MORE = 1.05
"""With this many times the room, a chain that did not fit is tried again."""
_BROKEN = (
    "That is as a chain of blocks, since the model does not trace as one graph. With remat.blocks "
    "set to never, each of Dynamo's graphs is planned instead, which mostly needs more."
)
_REPEAT = (
    "That is as a chain of blocks. The whole graph may need less, but a part of this call has run "
    "and has changed Python objects or tensors. Call it again, or set remat.blocks to never."
)


class _Refused(NamedTuple):
    """A call that the chain had no room for."""

    has_gradients: bool
    sides: _Sides
    room: float

    def covers(self, has_gradients: bool, sides: _Sides, room: int) -> bool:
        """True if the chain would have no room for this call either."""
        is_as_large = len(sides) == len(self.sides) and all(map(int.__le__, self.sides, sides))
        return has_gradients == self.has_gradients and is_as_large and room <= _MORE * self.room


class Router:
    """The calls of one function. `model` is the user's own module or function."""

    def __init__(
        self,
        owner: Backend,
        model: Any,
        function: _Call,
        compiled: _Call,
        compile_call: Callable[[_Call], _Call],
        may_chain: bool,
    ) -> None:
        self._owner, self._model, self._function, self._compiled = owner, model, function, compiled
        self._compile_call, self._may_chain = compile_call, may_chain
        self._strict: _Call | None = None
        self._stacks: Stacks | None = None
        self._prospect: Prospect | None = None
        self._pretrained: list[Any] = []
        self._is_off, self._had_engine = not may_chain, False
        self._has_breaks = set[bool]()
        """The values of `is_grad_enabled` under which the model does not trace whole."""
        self._refused = list[_Refused]()
        self._has_called_blocks = False
        self._files: list[ModuleType] | None = None

    def run(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], largest: Mapping[int, int] | None
    ) -> Any:
        if self._files is None:
            self._files = files_with_scans(modules_of(self._model, args, kwargs).values())
        with scans_as_ops(self._files):
            return self._route(args, kwargs, largest)

    def _route(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], largest: Mapping[int, int] | None
    ) -> Any:
        if self._is_off and not has_ranks():
            return self._owner.tracker.run(self._compiled, args, kwargs, largest)
        roots = modules_of(self._model, args, kwargs)
        engines = Engines.of(roots.values())
        with self._owner.replicas.together(engines.ddp):
            if stacks := self._find(roots, engines, args, kwargs):
                return self._with_blocks(stacks, engines, args, kwargs, largest)
            return self._owner.tracker.run(self._compiled, args, kwargs, largest)

    def _with_blocks(
        self,
        stacks: Stacks,
        engines: Engines,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        largest: Mapping[int, int] | None,
    ) -> Any:
        owner, tensors, mode = self._owner, plain_tensors((args, kwargs)), torch.is_grad_enabled()
        sides = tuple(side for tensor in tensors for side in tensor.shape)
        remat = owner.spec.remat
        if mode and remat.total and remat.offload == "never" and not has_ranks():
            self._prospect = self._prospect or Prospect(stacks)
            owner.tracker.note_prospect(self._prospect.room(stacks, tensors))
        if self._may_be_whole(stacks, engines) and self._prefers_whole(stacks, mode, sides):
            try:
                return self._whole(args, kwargs, largest, is_repeat=False)
            except frames.GraphBreakError:
                self._has_breaks.add(mode)
        may_rewind = self._may_be_whole(stacks, engines)
        rewinds = may_rewind or self._may_start_again
        call = ChainedCall(
            owner, self._function, stacks, engines, self._pretrained, sides, largest, rewinds
        )
        try:
            result = call.run(args, kwargs)
        except Unfit as unfit:
            refusal = unfit.error
        else:
            assert call.step is not None
            self._has_called_blocks |= call.step.has_called_blocks
            is_useless = call.step.is_hindered or not self._has_called_blocks
            self._is_off = is_useless and not engines.groups
            return result
        self._start_again(call)
        self._refused.append(_Refused(mode, sides, refusal.limit or math.inf))
        if may_rewind:
            try:
                if not call.rewind():
                    raise EffectsError
                gc.collect()  # The frames of the abandoned forward still hold its tensors.
                return self._whole(args, kwargs, largest, is_repeat=True, libraries=call.libraries)
            except frames.GraphBreakError:
                self._has_breaks.add(mode)
            except EffectsError:
                refusal = replace(refusal, causes=(*refusal.causes, _REPEAT))
        if mode in self._has_breaks:
            refusal = replace(refusal, causes=(*refusal.causes, _BROKEN))
        del call
        gc.collect()
        raise owner.tracker.restated(refusal, is_evaluation=not mode)

    @property
    def _may_start_again(self) -> bool:
        """True if a chain that does not fit may be undone, and run with more room."""
        return False

    def _start_again(self, call: ChainedCall) -> None:
        """Raises if that is to happen to this call."""

    def _find(
        self,
        roots: Mapping[str, torch.nn.Module],
        engines: Engines,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Stacks | None:
        """Returns the blocks that this call may run as a chain."""
        if self._had_engine < engines.has_any:  # The model has been wrapped or sharded since.
            self._stacks, self._is_off, self._had_engine = None, not self._may_chain, True
        if self._is_off or packs_saved_tensors():
            return None
        if self._stacks is None or not self._stacks.are_of(roots):
            given = self._owner.spec.remat.blocks
            self._stacks = stacks = stacks_of(roots, given)
            self._prospect = None
            self._pretrained = [x for root in roots.values() for x in pretrained_parts(root)]
            self._is_off = not _is_worth_a_chain(stacks, given != "auto" or self._had_engine)
            self._is_off = self._is_off or self._has_own_checkpoints(stacks, args, kwargs)
        return None if self._is_off or keeps_cache(self._model, args, kwargs) else self._stacks

    def _has_own_checkpoints(
        self, stacks: Stacks, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> bool:
        """True if the code around the blocks calls torch's checkpoint, which Dynamo must trace."""
        callers = [each.forward for blocks in stacks.lists for each in blocks[0].parents]
        named = [value for caller in callers for _, value in named_by(caller)]
        if not isinstance(self._model, torch.nn.Module):
            named += (value for _, value in named_by(self._model, args, kwargs))
        return any(value is each for value in named for each in _CHECKPOINTS)

    def _may_be_whole(self, stacks: Stacks, engines: Engines) -> bool:
        is_chain = stacks.repeat_often or self._owner.spec.remat.blocks != "auto"
        is_chain = is_chain and self._owner.chain.is_preferred
        has_breaks = torch.is_grad_enabled() in self._has_breaks
        return not (is_chain or has_breaks or engines.groups or engines.replicas)

    def _prefers_whole(self, stacks: Stacks, mode: bool, sides: _Sides) -> bool:
        remat, most = self._owner.spec.remat, self._owner.tracker.room.most or 0
        if any(each.covers(mode, sides, most) for each in self._refused):
            return True
        is_min = remat.budget is not None and remat.budget.kind == "min" and mode
        is_open = remat.blocks == "auto" and not self._had_engine
        return is_open and (is_min or not stacks.repeat_often)

    def _whole(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        largest: Mapping[int, int] | None,
        is_repeat: bool,
        libraries: int = 0,
    ) -> Any:
        """Runs the step as one graph, or raises at a graph break before any of it has run."""
        owner, strict = self._owner, self._compiled
        if (code := frames.frame_code(self._function)) is None:
            if self._strict is None:
                function = frames.in_a_frame(self._function, owner.frame)
                owner.frame, self._strict = function.__code__, self._compile_call(function)
            code, strict = owner.frame, self._strict
        with owner.strictly(code, is_repeat, libraries):
            return owner.tracker.run(strict, args, kwargs, largest)


def stacks_of(roots: Mapping[str, torch.nn.Module], given: str | tuple[str, ...]) -> Stacks:
    patterns = () if isinstance(given, str) else given
    stacks = find_stacks(roots, patterns, is_layer)
    if patterns and not stacks.lists:
        paths = (path for x, root in roots.items() for path, _ in root.named_modules(prefix=x))
        examples = [path for path in paths if path[-1:].isdigit()][:2]
        raise SpecError(
            f"remat.blocks: {list(patterns)} matches no module of this step. "
            f"{f'Its lists have modules such as {examples}. ' * bool(examples)}"
            "Give patterns over the paths that named_modules() shows, or use auto."
        )
    return stacks


def _is_worth_a_chain(stacks: Stacks, is_asked_for: bool) -> bool:
    """True if the chain would start sooner, or may be needed to match plain checkpointing."""
    has_checkpoints = any(offers_checkpoint(x.module, x.parents, ()) for x in stacks.blocks)
    devices = {each.device for block in stacks.blocks for each in block.module.parameters()}
    is_wanted = is_asked_for or stacks.repeat_often or has_checkpoints
    return is_wanted and len(devices) == 1 and not runs_collectives(stacks.roots.values())
