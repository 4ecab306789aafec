"""Puts a job on the device that it names, and keeps off it the weights that do not fit."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch

from tightfit._backend.chain.backend import ChainBackend
from tightfit._backend.stages import Stages
from tightfit_chain import Placer, Stacks, Streamed
from tightfit_remat import Offloaded
from tightfit_step import Devices, plain_tensors

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def read_device(given: torch.device | str | int | None) -> torch.device | None:
    """Returns the value of `device=`, with its index."""
    if given is None:
        return None
    try:
        device = torch.device(given)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f'device={given!r} names no device. Pass "cuda" or "cpu".') from error
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise ValueError(
            f'device={given!r} is neither a CUDA card nor the CPU. Pass "cuda" or "cpu".'
        )
    if (device.index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(
            f"device={given!r} is not here: torch sees {count} CUDA devices. Pass another, or "
            "leave device out."
        )
    return torch.device(
        "cuda", torch.cuda.current_device() if device.index is None else device.index
    )


class Offloading:
    """The weights of one backend. They may leave the device only under a total with offload."""

    def __init__(self, stages: Stages, chain: ChainBackend, device: torch.device | None) -> None:
        self._stages, self._chain, self.device = stages, chain, device
        remat, self.placer = stages.spec.remat, None
        is_total = remat.limit is not None and remat.limit.kind in ("total", "auto")
        if remat.offload == "auto" and is_total and stages.stand_ins.may_move_weights:
            self.placer = chain.placer = Placer(chain.job, stages.tracker.allow_offload(device))
        self._devices: dict[torch.device, Devices] = {}

    def __bool__(self) -> bool:
        return bool(self.placer or self.device)

    def welcome(self, model: torch.nn.Module, may_stream: bool) -> None:
        """Moves a model to the named device, but for the weights that its first call will place."""
        if self.placer and may_stream:
            self.placer.residence.guard(model)
        if self.device:
            model.to(self.device)

    def before_call(
        self, roots: Collection[torch.nn.Module], stacks: Stacks | None, given: _Arguments
    ) -> tuple[_Arguments, Streamed | None]:
        """Returns the arguments on the device, and the weights that are off it, if any are.

        `stacks` is None if the call cannot fetch weights as it goes.
        """
        if not (self.placer and stacks):
            if self.placer:
                self.placer.gather(roots)
            elif self.device:
                for root in roots:
                    if any(x.device != self.device for x in (*root.parameters(), *root.buffers())):
                        root.to(self.device)
            return _on(self.device, given), None
        residence, tracker = self.placer.residence, self._stages.tracker
        tracker.adopt()
        device = residence.open(roots, self._chain.host_budget).device
        is_absent = self._stages.settings.card is not None
        if self.device or residence.has_away:
            given = _on(device, given)
        if device not in self._devices:
            tracker.note_chained(roots, device)
            devices = Devices.readied({device}, True, has_bias=True)
            self._devices[device] = replace(devices, is_absent=is_absent)
        room = tracker.shared_room(self._devices[device], given)
        host, is_card = self._chain.whole_host(device), is_absent or device.type == "cuda"
        return given, self.placer.place(stacks, plain_tensors(given), room, host, is_card)

    def report(self) -> Offloaded | None:
        return self.placer.offloaded() if self.placer else None

    def close(self, model: torch.nn.Module) -> None:
        if self.placer:
            self.placer.close(model)


def _on(device: torch.device | None, given: Any) -> Any:
    """Returns the arguments with their CPU tensors on the device. Other objects stay the same."""
    if device is None or device.type == "cpu":
        return given
    if isinstance(given, torch.Tensor):
        return given.to(device) if given.is_cpu and given.dim() else given
    if type(given) not in (tuple, list, dict):
        return given
    old = [*given.values()] if isinstance(given, dict) else given
    new = [_on(device, each) for each in old]
    if all(one is other for one, other in zip(old, new, strict=True)):
        return given
    return dict(zip(given, new, strict=True)) if isinstance(given, dict) else type(given)(new)
