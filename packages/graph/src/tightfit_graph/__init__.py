"""Joint graphs as plain data, and schedules as forward and backward graphs."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tightfit_graph._dump.draw import draw_graph
    from tightfit_graph._dump.dumper import Dumper, dump_graph
    from tightfit_graph._dump.loader import load_inputs
    from tightfit_graph._emit.collectives import Collectives
    from tightfit_graph._emit.emit import emit
    from tightfit_graph._emit.prune import without_tangents
    from tightfit_graph._extract.extract import extract, note_held_by_caller
    from tightfit_graph._extract.handovers import handing_over
    from tightfit_graph._extract.offloading import offloading
    from tightfit_graph._extract.probe import Probe
    from tightfit_graph._extract.reckoner import Reckoner
    from tightfit_graph._fx.kernels import adopt_kernels
    from tightfit_graph._fx.nodes import keep_unread_calls, note_checkpointed
    from tightfit_graph._fx.programs import compile_loops
    from tightfit_graph._fx.rereading import SavedByEager, note_rereadable, saved_by_eager
    from tightfit_graph._offload.host import link_to_host, release_host
    from tightfit_graph._problem import (
        Card,
        Handover,
        Link,
        Op,
        Problem,
        Schedule,
        Storage,
        Transfer,
    )
    from tightfit_graph._rewrites.variants import split_loss, tiled, without_square_masks
    from tightfit_graph._torch import as_if_traced_at

__all__ = [
    "Card",
    "Collectives",
    "Dumper",
    "Handover",
    "Link",
    "Op",
    "Probe",
    "Problem",
    "Reckoner",
    "SavedByEager",
    "Schedule",
    "Storage",
    "Transfer",
    "adopt_kernels",
    "as_if_traced_at",
    "compile_loops",
    "draw_graph",
    "dump_graph",
    "emit",
    "extract",
    "handing_over",
    "keep_unread_calls",
    "link_to_host",
    "load_inputs",
    "note_checkpointed",
    "note_held_by_caller",
    "note_rereadable",
    "offloading",
    "release_host",
    "saved_by_eager",
    "split_loss",
    "tiled",
    "without_square_masks",
    "without_tangents",
]

# Loaded on first use, so that whoever needs only the plain data does not import torch.
_HOMES = {
    "Card": "_problem",
    "Collectives": "_emit.collectives",
    "Dumper": "_dump.dumper",
    "Handover": "_problem",
    "Link": "_problem",
    "Op": "_problem",
    "Probe": "_extract.probe",
    "Problem": "_problem",
    "Reckoner": "_extract.reckoner",
    "SavedByEager": "_fx.rereading",
    "Schedule": "_problem",
    "Storage": "_problem",
    "Transfer": "_problem",
    "adopt_kernels": "_fx.kernels",
    "as_if_traced_at": "_torch",
    "compile_loops": "_fx.programs",
    "draw_graph": "_dump.draw",
    "dump_graph": "_dump.dumper",
    "emit": "_emit.emit",
    "extract": "_extract.extract",
    "handing_over": "_extract.handovers",
    "keep_unread_calls": "_fx.nodes",
    "link_to_host": "_offload.host",
    "load_inputs": "_dump.loader",
    "note_checkpointed": "_fx.nodes",
    "note_held_by_caller": "_extract.extract",
    "note_rereadable": "_fx.rereading",
    "offloading": "_extract.offloading",
    "release_host": "_offload.host",
    "saved_by_eager": "_fx.rereading",
    "split_loss": "_rewrites.variants",
    "tiled": "_rewrites.variants",
    "without_square_masks": "_rewrites.variants",
    "without_tangents": "_emit.prune",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
