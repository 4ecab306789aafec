"""The command line."""

from tightfit._cli.commands import app, main

__all__ = ["app", "main"]  # Installed scripts name them here.
