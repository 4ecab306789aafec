"""Compilers for the graphs of a training step: Inductor, regions of it, and debugging aids."""

from tightfit_regional._compiler import BOUNDARY, UNREAD, Compiler, Workspace
from tightfit_regional._errors import SettingsError
from tightfit_regional._registry import compiler
from tightfit_regional._segments.program import in_segments

__all__ = [
    "BOUNDARY",
    "UNREAD",
    "Compiler",
    "SettingsError",
    "Workspace",
    "compiler",
    "in_segments",
]
