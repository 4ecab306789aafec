"""Holds one memory budget over a running step, whatever graphs it calls."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tightfit_step._buckets import Bucket
    from tightfit_step._budget import Aim, Budget, Overhead, spell_size
    from tightfit_step._devices import Devices
    from tightfit_step._engines import sharded_inputs
    from tightfit_step._gates import deferred, gated
    from tightfit_step._graph import PlannedGraph
    from tightfit_step._host import host_room
    from tightfit_step._in_backward import step_in_backward
    from tightfit_step._ledger import Ledger
    from tightfit_step._parameters import Parameters
    from tightfit_step._torch import with_node
    from tightfit_step._tracker import Tracker

__all__ = [
    "Aim",
    "Bucket",
    "Budget",
    "Devices",
    "Ledger",
    "Overhead",
    "Parameters",
    "PlannedGraph",
    "Tracker",
    "deferred",
    "gated",
    "host_room",
    "sharded_inputs",
    "spell_size",
    "step_in_backward",
    "with_node",
]

# Loaded on first use, so that reading a budget does not import torch.
_HOMES = {
    "Aim": "_budget",
    "Bucket": "_buckets",
    "Budget": "_budget",
    "Devices": "_devices",
    "Ledger": "_ledger",
    "Overhead": "_budget",
    "Parameters": "_parameters",
    "PlannedGraph": "_graph",
    "Tracker": "_tracker",
    "deferred": "_gates",
    "gated": "_gates",
    "host_room": "_host",
    "sharded_inputs": "_engines",
    "spell_size": "_budget",
    "step_in_backward": "_in_backward",
    "with_node": "_torch",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
