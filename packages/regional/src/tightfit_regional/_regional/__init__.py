"""Inductor for marked regions only."""

from tightfit_regional._regional.compiler import Regional

__all__ = ["Regional"]  # Installed entry points name it here.
