"""The names under which models saved before the format had a version hold a layer's checkpoint."""

from tightfit_adapters._checkpointing import _unless_planned, _unless_traced

__all__ = ["_unless_planned", "_unless_traced"]
