"""The name under which models saved before the format had a version hold a layer's checkpoint."""

from tightfit_adapters._checkpointing import _unless_planned

__all__ = ["_unless_planned"]
