"""Runs an optimizer on one parameter at a time, and tries out whether that changes its result."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from tightfit_step import _torch

_SIDE = 4
"""The longest side of a parameter in a trial."""


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class Updates:
    """The updates that together make one step of the optimizer.

    Each runs the optimizer's own `step` on a shallow twin, which shares its state.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._counters: dict[int | None, dict[str, Any]] = {}
        """What the latest update changed in each group and, under None, in the optimizer."""

    def run(self, chosen: Mapping[torch.Tensor, int], others: Iterable[torch.Tensor] = ()) -> None:
        """Updates the `chosen` parameters, and none of the `others` that have a gradient.

        Each of the chosen comes with the index of its group.
        """
        optimizer = self._optimizer
        hidden = {each: each.grad for each in others if each not in chosen}
        groups = dict(enumerate(map(dict, optimizer.param_groups)))
        if _is_torchs(optimizer):  # Any other may keep settings by position, so all stay in place.
            groups, hidden = (
                {index: groups[index] | {"params": []} for index in chosen.values()},
                {},
            )
            for parameter, index in chosen.items():
                groups[index]["params"].append(parameter)
        twin = _torch.twin(optimizer, [*groups.values()])
        before = dict(vars(twin))
        try:
            for each in hidden:
                each.grad = None
            _torch.step_unhooked(twin)
        finally:
            for each, gradient in hidden.items():
                each.grad = gradient
        for parameter, index in chosen.items():
            parameter.grad = None
            torch.autograd.graph.increment_version(parameter)  # Fused kernels do not.
            self._counters[index] = _changed(optimizer.param_groups[index], groups[index], "params")
        self._counters[None] = _changed(before, vars(twin), "param_groups")

    def count(self) -> None:
        """Gives an optimizer that counts its steps itself one count for all these updates."""
        for index, changes in self._counters.items():
            held = vars(self._optimizer) if index is None else self._optimizer.param_groups[index]
            held.update(changes)


def updates_each_alone(optimizer: Optimizer, strictly_on: torch.device | None = None) -> bool:
    """False if a miniature of the optimizer gives other weights for one parameter at a time.

    Nothing can be told of one that draws random numbers, or whose miniature does not run. But if it
    is tried `strictly_on` a device, it draws the same numbers each time, and any doubt gives False.
    """
    if _is_torchs(optimizer):
        return not isinstance(optimizer, torch.optim.LBFGS)
    devices = {strictly_on or each.device for each in parameters_of(optimizer)}
    cards = [each for each in devices if each.type == "cuda"]

    def trial(apart: bool) -> list[torch.Tensor]:
        with torch.random.fork_rng(cards, enabled=strictly_on is not None):
            return _trial(optimizer, apart, strictly_on)

    with torch.random.fork_rng(cards):
        try:
            plain = trial(apart=False)
            if not _are_close(plain, trial(apart=False)):
                return strictly_on is None
        except Exception:  # It is somebody else's code, and may fail in any way.
            return strictly_on is None
        try:
            return _are_close(plain, trial(apart=True))
        except Exception:
            return False


def _trial(optimizer: Optimizer, apart: bool, device: torch.device | None) -> list[torch.Tensor]:
    """Returns the weights of a miniature after a few steps, on gradients from small to large."""
    generator = torch.Generator().manual_seed(0)

    def noise(like: torch.Tensor) -> torch.Tensor:
        shape = [min(side, _SIDE) for side in like.shape]
        return torch.randn(shape, generator=generator, device="cpu").to(device or like.device)

    copies: dict[int, Any] = {id(optimizer.state): defaultdict(dict)}
    copies |= {
        id(each): torch.nn.Parameter(noise(each) / 1000) for each in parameters_of(optimizer)
    }
    small = _torch.twin(optimizer, optimizer.param_groups)
    vars(small).update(copy.deepcopy(vars(small), copies))
    for group in small.param_groups:
        if isinstance(group.get("lr"), int | float):
            group["lr"] = max(group["lr"], 0.1)  # A warm-up's 0 would hide any difference.
    trends = {each: noise(each) for each in parameters_of(small)}
    for scale in (0.01, 1, 1, 1, 100):
        updates = Updates(small)
        for index, group in enumerate(small.param_groups):
            for parameter in group["params"]:
                parameter.grad = (trends[parameter] + noise(parameter)) * scale
                if apart:
                    updates.run({parameter: index})
        updates.count()
        _torch.step_unhooked(small)
        updates.count()
    return parameters_of(small)


def _are_close(ours: list[torch.Tensor], theirs: list[torch.Tensor]) -> bool:
    return all((a - b).norm() <= 1e-5 * b.norm() for a, b in zip(ours, theirs, strict=True))


def _is_torchs(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")


def _changed(before: dict[str, Any], after: dict[str, Any], but: str) -> dict[str, Any]:
    return {k: value for k, value in after.items() if k != but and value is not before.get(k)}
