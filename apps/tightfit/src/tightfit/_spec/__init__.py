"""Reads and validates a spec, without torch."""

from tightfit._spec.errors import SpecError
from tightfit._spec.model import (
    CompileSpec,
    GraphSpec,
    PipelineSpec,
    RegionSpec,
    RematSpec,
    RuntimeSpec,
    load_spec,
)

# Stored pickles name the classes here.
__all__ = [
    "CompileSpec",
    "GraphSpec",
    "PipelineSpec",
    "RegionSpec",
    "RematSpec",
    "RuntimeSpec",
    "SpecError",
    "load_spec",
]
