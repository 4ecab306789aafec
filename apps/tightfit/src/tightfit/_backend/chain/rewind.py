"""Undoes the part of a forward that a chain has run, so that the whole graph can run it instead."""

import random
from collections.abc import Iterable

import torch

from tightfit import _torch
from tightfit_chain import Step

_SMALL = 2**16
"""Buffers of up to this many bytes, such as running statistics, are copied beforehand."""


class Rewind:
    """The random generators and the modules' tensors before a step."""

    def __init__(
        self,
        roots: Iterable[torch.nn.Module],
        arguments: Iterable[torch.Tensor],
        device: torch.device,
    ) -> None:
        modules = {module for root in roots for module in root.modules()}
        buffers = {each for module in modules for each in module.buffers(recurse=False)}
        weights = {each for module in modules for each in module.parameters(recurse=False)}
        self._copies = {each: each.detach().clone() for each in buffers if each.nbytes <= _SMALL}
        others = (each for each in {*weights, *buffers, *arguments} if each not in self._copies)
        self._versions = [(x, _torch.version(x)) for x in others if not x.is_inference()]
        self._cards = [device] * (device.type == "cuda" and torch.cuda.is_initialized())
        self._pythons = random.getstate()
        with _torch.real_tensors():
            self._states = [torch.get_rng_state(), *map(torch.cuda.get_rng_state, self._cards)]

    @property
    def bytes(self) -> int:
        copies = sum(-(-each.nbytes // 512) * 512 for each in self._copies.values())
        return copies + self._states[0].nbytes * (not self._cards)

    def restore(self, step: Step) -> bool:
        """Puts them back. Returns False, and changes nothing, if the step has done more."""
        copied = set(map(_torch.storage_id, self._copies))
        if step.has_effects or not step.written <= copied:
            return False
        if any(_torch.version(tensor) != version for tensor, version in self._versions):
            return False
        random.setstate(self._pythons)
        for buffer, copy in self._copies.items():
            buffer.data.copy_(copy)
        with _torch.real_tensors():
            torch.set_rng_state(self._states[0])
            for card, state in zip(self._cards, self._states[1:], strict=True):
                torch.cuda.set_rng_state(state, card)
        return True
