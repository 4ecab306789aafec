"""Drives Inductor, and reads the code that it writes."""

from tightfit_regional._inductor.compiler import Inductor

__all__ = ["Inductor"]  # Installed entry points name it here.
