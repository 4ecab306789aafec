"""Joint graphs as plain data, and schedules as forward and backward graphs."""

from tightfit_graph._collectives import Collectives
from tightfit_graph._draw import draw_graph
from tightfit_graph._dump import Dumper, dump_graph
from tightfit_graph._dump_loader import load_inputs
from tightfit_graph._emit import emit
from tightfit_graph._extract import extract
from tightfit_graph._probe import Probe
from tightfit_graph._problem import Op, Problem, Schedule, Storage
from tightfit_graph._prune import without_tangents
from tightfit_graph._rereading import note_rereadable
from tightfit_graph._split import split_loss

__all__ = [
    "Collectives",
    "Dumper",
    "Op",
    "Probe",
    "Problem",
    "Schedule",
    "Storage",
    "draw_graph",
    "dump_graph",
    "emit",
    "extract",
    "load_inputs",
    "note_rereadable",
    "split_loss",
    "without_tangents",
]
